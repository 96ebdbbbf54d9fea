"""Packs all that `paceline check` needs on a machine with no network: Paceline's source,
llama.cpp's, and wheels for Python 3.12 on x86-64 Linux. bundle-run.sh is its run.sh.

    python scripts/bundle.py dist/paceline-check.tar.xz
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

_MAX_BYTES = 60 * 2**20
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(5, 35)] + ["manylinux2014_x86_64"]
_BUILD_TOOLS = "pip", "cmake", "ninja", "scikit-build-core", "hatchling", "nvidia-nvml-dev"
# Folders of llama.cpp that no build reads. They are three quarters of its source.
_NOT_BUILT = re.compile(
    r"/\.git(/|$)|/vendor/llama\.cpp/(models|docs|examples|benches|media|tests|ui/apps/chat/(src|tests))/"
)


def download(folder: Path, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)]
    subprocess.run([*pip, "-c", str(ROOT / "constraints.txt"), *arguments], check=True)


def add_wheels(folder: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [each for each in project["dependencies"] if not each.startswith("llama-cpp-python")]
    wanted += ["diskcache", *project["optional-dependencies"]["valkey"], *_BUILD_TOOLS]
    platforms = (f"--platform={platform}" for platform in _PLATFORMS)
    download(folder, "--only-binary=:all:", "--python-version=3.12", *platforms, *wanted)
    for wheel in folder.glob("*.whl"):
        store_uncompressed(wheel)


def store_uncompressed(wheel: Path) -> None:
    """Leaves the compression to xz, which makes the bundle half as large."""
    with zipfile.ZipFile(wheel) as source:
        members = [(member, source.read(member)) for member in source.infolist()]
    with zipfile.ZipFile(wheel, "w") as stored:
        for member, data in members:
            stored.writestr(member, data, zipfile.ZIP_STORED)


def add_llama_source(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download(Path(scratch), "--no-deps", "--no-binary=llama-cpp-python", "llama-cpp-python")
        [sdist] = Path(scratch).iterdir()
        with (
            tarfile.open(sdist) as whole,
            tarfile.open(folder / sdist.name, "w:gz", compresslevel=0) as slim,
        ):
            for member in whole:
                if not _NOT_BUILT.search(member.name):
                    slim.addfile(member, whole.extractfile(member) if member.isfile() else None)


def write_bundle(path: Path) -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    with tempfile.TemporaryDirectory() as wheels:
        add_wheels(Path(wheels))
        add_llama_source(Path(wheels))
        packed = Path(wheels).with_suffix(".tar.xz")
        with tarfile.open(packed, "w:xz", preset=9) as bundle:
            for name in filter(None, listing.split("\0")):
                bundle.add(ROOT / name, f"paceline-check/{name}")
            bundle.add(ROOT / "scripts/bundle-run.sh", "paceline-check/run.sh")
            bundle.add(wheels, "paceline-check/wheels")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(packed, path)
    size = path.stat().st_size
    print(f"{path}: {size / 2**20:.1f} MiB")
    if size > _MAX_BYTES:
        sys.exit(f"paceline: the bundle must stay under {_MAX_BYTES // 2**20} MiB")


if __name__ == "__main__":
    write_bundle(Path(sys.argv[1]))
