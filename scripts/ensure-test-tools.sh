#!/bin/sh
# Usage: ensure-test-tools.sh VENV. Obtains the programs that tests run, where they are missing.
# A program that cannot be installed fails only the tests that need it.
set -u
venv=$(cd "$1" && pwd)
. "$(dirname "$0")/packages.sh"
PATH=$PATH:$venv/bin

get_chromium() {
    apt_install chromium-headless-shell fonts-dejavu-core || apt_install chromium fonts-dejavu-core
}

# Unpacks a Debian package into the environment. Installing it would start a service.
unpack() {
    folder=$venv/$1
    has apt-get && mkdir -p "$folder" && { as_root apt-get update -qq; cd "$folder"; } &&
        apt-get download -qq "$1" && dpkg -x "$1"_*.deb .
}

get_nginx() {
    if unpack nginx; then link "$folder/usr/sbin/nginx" nginx; else has brew && brew install nginx; fi
}

get_registry() { unpack docker-registry && link "$folder/usr/bin/docker-registry" docker-registry; }

get_openssl() { apt_install openssl; }

get_prometheus() {
    if unpack prometheus; then
        link "$folder/usr/bin/prometheus" prometheus && link "$folder/usr/bin/promtool" promtool
    else
        has brew && brew install prometheus
    fi
}

# From conda-forge, because Debian's package is the old Compose 1.
get_compose() {
    conda_install docker-compose &&
        link "$(find "$venv/docker-compose" -name docker-compose -type f | head -n 1)" docker-compose
}

obtain() {
    echo "==> Installing $1 for the tests (about a minute)"
    ("get_$1") || echo "paceline: could not install $1; put it on PATH" >&2
}

has chromium-headless-shell || has chromium || has chromium-browser || has google-chrome ||
    obtain chromium
has nginx || obtain nginx
has docker-registry || obtain registry
has openssl || obtain openssl
{ has prometheus && has promtool; } || obtain prometheus
[ -x "$venv/bin/docker-compose" ] || docker compose version >/dev/null 2>&1 || obtain compose
