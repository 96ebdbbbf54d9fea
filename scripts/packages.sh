# Ways to obtain a program without asking for a password. A script sets $venv, then sources this.

has() { command -v "$1" >/dev/null 2>&1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else has sudo && sudo -n "$@"; fi; }

# link PROGRAM NAME: puts a program into the environment's scripts folder.
link() { [ -x "$1" ] && ln -sf "$1" "$venv/bin/$2"; }

apt_install() {
    has apt-get && as_root apt-get update -qq &&
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# conda_install PACKAGE: installs it from conda-forge into $venv/PACKAGE.
conda_install() {
    for tool in micromamba mamba conda; do
        has $tool && $tool create -y -q -p "$venv/$1" --override-channels -c conda-forge "$1" && return
    done
    return 1
}
