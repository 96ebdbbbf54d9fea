#!/bin/sh
# Usage: build-llama.sh VENV. Compiles the pinned llama-cpp-python into an environment, for
# the GPU that choose_backend.py picks, unless that very build is there. An interrupted build goes
# on where it stopped. llama.cpp's source stays in VENV/share, for its converter and its server.
set -eu
fail() { echo "paceline: $1" >&2; exit 1; }

[ -x "$1/bin/pip" ] || fail "$1 is not an environment with pip; make one with \`python3 -m venv\`"
command -v "${CXX:-c++}" >/dev/null || fail "found no C++ compiler, which llama.cpp needs"
venv=$(cd "$1" && pwd)
root=$(cd "$(dirname "$0")/.." && pwd)
work=$venv/llama-build log=$venv/llama-build.log

CMAKE_ARGS=$(PYTHONPATH=$root "$venv/bin/python" "$root/scripts/choose_backend.py" "$venv")
export CMAKE_ARGS
pin=$(grep -i '^llama.cpp.python==' "$root/constraints.txt")
recipe="$pin $(cksum <"$root/scripts/llama-build.cmake") $CMAKE_ARGS"
is_recipe() { [ "$(cat "$1" 2>/dev/null)" = "$recipe" ]; }
is_recipe "$venv/llama-build.recipe" && exit

fetch() {
    rm -rf "$work" && mkdir -p "$work/source" &&
        "$venv/bin/pip" download --no-deps --no-binary llama-cpp-python --dest "$work" "$pin" &&
        tar -xzf "$work"/*.tar.gz -C "$work/source" --strip-components 1 --exclude .git &&
        echo "$recipe" >"$work/recipe"
}

compile() {
    "$venv/bin/pip" install --verbose --no-deps --force-reinstall --no-cache-dir "$work/source" \
        --config-settings "build-dir=$work/objects" \
        --config-settings "cmake.define.CMAKE_PROJECT_llama_cpp_INCLUDE=$root/scripts/llama-build.cmake"
}

echo "==> Compiling llama.cpp${CMAKE_ARGS:+ with $CMAKE_ARGS}"
echo "    (once: under ten minutes on two cores, and several times that for a GPU)"
rm -f "$log.ok" "$venv/llama-build.recipe"
{ { is_recipe "$work/recipe" || fetch; } && compile && touch "$log.ok"; } 2>&1 |
    tee "$log" | while read -r first second _; do
    # Ninja counts steps as [10/151], and Make as [ 10%].
    case $first$second in \[*0/*\]* | \[*0%\]*) echo "    ${first%%]*}${second%%[!0-9%]*}]" ;; esac
done
[ -e "$log.ok" ] || {
    { grep -m 5 -A 3 -e "error:" -e "CMake Error" "$log" || :; tail -n 20 "$log"; } | cut -c -300 >&2
    fail "the build failed; all of it is in $log${CMAKE_ARGS:+. LLAMA_BACKEND=cpu CMAKE_ARGS= builds for the CPU}"
}
mkdir -p "$venv/share"
rm -rf "$venv/share/llama.cpp" "$venv/llama-server" "$venv/bin/llama-server"
mv "$work/source/vendor/llama.cpp" "$venv/share/"
mv "$work/recipe" "$venv/llama-build.recipe"
rm -rf "$work"
