#!/bin/sh
# Usage: build-llama.sh VENV. Compiles the pinned llama-cpp-python into an environment, with
# llama-build.cmake. CMAKE_ARGS picks a GPU backend, such as -DGGML_CUDA=on.
set -eu
venv=$1
scripts=$(cd "$(dirname "$0")" && pwd)

fail() { echo "paceline: $1" >&2; exit 1; }

[ -x "$venv/bin/pip" ] || fail "$venv is not an environment with pip; make one with \`python3 -m venv\`"
command -v "${CXX:-c++}" >/dev/null || fail "found no C++ compiler, which llama.cpp needs"
echo "==> Compiling llama.cpp (once: 4 to 7 minutes on two cores, longer for a GPU)"
log=$venv/llama-build.log
rm -f "$log.ok"
# A wheel from pip's cache or from an index would not have CMAKE_ARGS.
{
    "$venv/bin/pip" install --verbose --no-deps --force-reinstall --no-cache-dir \
        --no-binary llama-cpp-python "$(grep -i '^llama.cpp.python==' "$scripts/../constraints.txt")" \
        --config-settings "cmake.define.CMAKE_PROJECT_llama_cpp_INCLUDE=$scripts/llama-build.cmake" 2>&1 &&
        touch "$log.ok"
} | tee "$log" | while read -r first second _; do
    # Ninja counts steps as [10/151], and Make as [ 10%].
    case $first$second in \[*0/*\]* | \[*0%\]*) echo "    ${first%%]*}${second%%[!0-9%]*}]" ;; esac
done
[ -e "$log.ok" ] || { tail -n 30 "$log" >&2; fail "the build failed; all of it is in $log"; }
