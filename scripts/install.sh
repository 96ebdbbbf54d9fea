#!/bin/sh
# Usage: install.sh PYTHON VENV. Makes the environment, with llama.cpp built for this machine. It
# does nothing if that is there already.
set -eu
python=$1 venv=$2

fail() { echo "paceline: $1" >&2; exit 1; }

if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "$python is not Python 3.11 or newer; name one with \`make PYTHON=...\`"
    "$python" -m venv "$venv" || fail "cannot make $venv; on Debian, install python3-venv"
fi
sh scripts/build-llama.sh "$venv"
