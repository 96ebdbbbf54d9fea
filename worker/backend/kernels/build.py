"""Compiles the kernels into one library. It needs only a C++17 compiler and the standard library,
since the wheel's build runs it before anything is installed.

    python worker/backend/kernels/build.py [--output FILE] [FLAG ...]
"""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY = FOLDER / "libpaceline_kernels.so"

# -ffp-contract=off stops the compiler from fusing multiplies and adds, so all tiles round alike.
_FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=off -pthread -Wall -Wextra"
_AVX2 = "-mavx2 -mfma -mf16c"
# The linker keeps the first copy of an inline function, so the least demanding set comes first.
INSTRUCTION_SETS = {
    "AVX2": _AVX2,
    "AVX-VNNI": f"{_AVX2} -mavxvnni",
    "AVX-512 VNNI": f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
}


class BuildError(Exception):
    pass


def is_supported() -> bool:
    return platform.system() == "Linux" and platform.machine() == "x86_64"


def build(library: Path = LIBRARY, flags: Sequence[str] = ()) -> None:
    if not is_supported():
        raise BuildError("they are for Linux on x86-64")
    # An old library must not outlast a failed build, nor be written over while a worker maps it.
    library.unlink(missing_ok=True)
    sources = sorted(path for path in FOLDER.glob("*.cpp") if path.name != "isa.cpp")
    units = [[str(source), "-mpopcnt"] for source in sources]
    units += [
        [str(FOLDER / "isa.cpp"), f"-DISA={re.sub('[- ]', '_', name.lower())}", *isa.split()]
        for name, isa in INSTRUCTION_SETS.items()
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        commands = [[*u, *flags, "-c", "-o", out] for u, out in zip(units, objects, strict=True)]
        list(pool.map(run_compiler, reversed(commands)))
        run_compiler([*objects, *flags, "-shared", "-ldl", "-o", str(library)])


def run_compiler(arguments: Sequence[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    try:
        done = subprocess.run([*compiler, *_FLAGS.split(), *arguments], capture_output=True)
    except OSError as error:
        raise BuildError(f"cannot run {compiler[0]}: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"{compiler[0]} failed:\n{done.stderr.decode(errors='replace')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Other arguments go to the compiler.")
    parser.add_argument("--output", type=Path, default=LIBRARY)
    options, extra_flags = parser.parse_known_args()
    try:
        build(options.output, extra_flags)
    except BuildError as error:
        sys.exit(f"paceline: cannot build the kernels: {error}")
