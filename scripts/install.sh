#!/bin/sh
# Usage: install.sh PYTHON VENV. Makes the environment, with the versions in constraints.txt.
set -eu
python=$1 venv=$2

fail() { echo "paceline: $1" >&2; exit 1; }

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "$python is not Python 3.11 or newer; name one with \`make PYTHON=...\`"
if [ ! -x "$venv/bin/pip" ]; then
    "$python" -m venv "$venv" || fail "cannot make $venv; on Debian, install python3-venv"
fi

pin=$(grep -i '^llama.cpp.python==' constraints.txt)
hook=$PWD/scripts/llama-build.cmake
recipe="$pin $(cksum <"$hook")"
if [ "$(cat "$venv/llama-build.recipe" 2>/dev/null)" != "$recipe" ]; then
    command -v "${CXX:-c++}" >/dev/null || fail "found no C++ compiler, which llama.cpp needs"
    echo "==> Compiling llama.cpp (once: about 4 minutes on two cores, less on more)"
    log=$venv/llama-build.log
    rm -f "$log.ok"
    # CMAKE_ARGS picks a GPU backend, such as -DGGML_CUDA=on. A wheel from pip's cache or from an
    # index would have neither that nor the hook.
    {
        "$venv/bin/pip" install --verbose --no-deps --force-reinstall --no-cache-dir \
            --no-binary llama-cpp-python "$pin" \
            --config-settings "cmake.define.CMAKE_PROJECT_llama_cpp_INCLUDE=$hook" 2>&1 &&
            touch "$log.ok"
    } | tee "$log" | while read -r first second _; do
        # Ninja counts steps as [10/151], and Make as [ 10%].
        case $first$second in \[*0/*\]* | \[*0%\]*) echo "    ${first%%]*}${second%%[!0-9%]*}]" ;; esac
    done
    [ -e "$log.ok" ] || { tail -n 30 "$log" >&2; fail "the build failed; all of it is in $log"; }
    echo "$recipe" >"$venv/llama-build.recipe"
fi

echo "==> Installing Paceline and its packages (about a minute)"
"$venv/bin/pip" install --quiet -c constraints.txt -e .
