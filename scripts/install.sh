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

recipe="$(grep -i '^llama.cpp.python==' constraints.txt) $(cksum <scripts/llama-build.cmake)"
if [ "$(cat "$venv/llama-build.recipe" 2>/dev/null)" != "$recipe" ]; then
    sh scripts/build-llama.sh "$venv"
    echo "$recipe" >"$venv/llama-build.recipe"
fi

echo "==> Installing Paceline and its packages (about a minute)"
"$venv/bin/pip" install --quiet -c constraints.txt -e .
