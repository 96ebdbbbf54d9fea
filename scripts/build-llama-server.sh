#!/bin/sh
# Usage: build-llama-server.sh VENV. Builds the pinned llama-server for `paceline check` to compare
# with. It links to the environment's ggml, so no GPU kernel is compiled twice.
set -eu
fail() { echo "paceline: $1" >&2; exit 1; }

venv=$(cd "$1" && pwd)
PATH=$PATH:$venv/bin
build=$venv/llama-server log=$venv/llama-server.log
[ -d "$venv/share/llama.cpp" ] || fail "$1 has no source of llama.cpp; run build-llama.sh first"
command -v cmake >/dev/null || fail "found no cmake; \`$1/bin/pip install cmake\` installs it"
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')

echo "==> Compiling llama-server (once: about 10 minutes on two cores)"
{
    cmake -S "$venv/share/llama.cpp" -B "$build" -DCMAKE_BUILD_TYPE=Release \
        -DLLAMA_USE_SYSTEM_GGML=ON "-DCMAKE_PREFIX_PATH=$packages" -DLLAMA_OPENSSL=OFF \
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
        -DLLAMA_BUILD_APP=OFF &&
        cmake --build "$build" --target llama-server \
            --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}"
} >"$log" 2>&1 || { tail -n 30 "$log" >&2; fail "the build failed; all of it is in $log"; }
ln -sf "$build/bin/llama-server" "$venv/bin/"
