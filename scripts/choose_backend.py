"""Prints the CMake arguments that build llama.cpp for this machine's GPU, and warns if it has one
that the build will not use. It needs only the standard library.

    PYTHONPATH=. python scripts/choose_backend.py VENV

LLAMA_BACKEND overrides the choice. CMAKE_ARGS is added to it, or replaces it if it names a backend.
Both are remembered in VENV until they are given again.
"""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.host.gpus import Gpu, Maker, output_of, present

_NAMES_BACKEND = re.compile(r"-D\s*GGML_(CUDA|HIP|VULKAN|METAL|SYCL|MUSA|CANN|OPENCL)(:\w+)?=")
_MIN_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_MIN_ROCM = (6, 3)
_VULKAN_HEADERS = "vulkan/vulkan.hpp", "spirv/unified1/spirv.hpp"


class Unavailable(Exception):
    """Says why a backend cannot be built here."""


class Choice(NamedTuple):
    arguments: list[str]
    warnings: Sequence[str] = ()


def cuda(gpus: Sequence[Gpu]) -> list[str]:
    if not (gpus := [gpu for gpu in gpus if gpu.architecture]):
        raise Unavailable("nvidia-smi finds no GPU; install NVIDIA's driver")
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) or _tool("nvcc", "CUDA", "/usr/local")
    major, minor = _version(output_of(nvcc, "--version").partition("release")[2])
    if 0 < (driver := gpus[0].driver_version) < (least := _MIN_DRIVERS.get(major, 0)):
        raise Unavailable(f"CUDA {major}.{minor} needs driver {least} or newer, not {driver}")
    for gpu in gpus:
        if f"sm_{gpu.architecture}" not in output_of(nvcc, "--list-gpu-code").split():
            raise Unavailable(f"CUDA {major}.{minor} cannot compile for {gpu.name}")
    # CMake reads this variable too. A toolkit refuses a compiler that is newer than itself.
    compiler = [nvcc, *(["-ccbin", host] if (host := os.environ.get("CUDAHOSTCXX")) else [])]
    if not output_of(*compiler, "-M", "-x", "cu", os.devnull):
        raise Unavailable(
            f"CUDA {major}.{minor} refuses the C++ compiler; name an older one with CUDAHOSTCXX"
        )
    architectures = ";".join(sorted({f"{gpu.architecture}-real" for gpu in gpus}))
    return [
        "-DGGML_CUDA=ON",
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DCMAKE_CUDA_ARCHITECTURES={architectures}",
        *_missing_from_toolkit(compiler, major),
    ]


def _missing_from_toolkit(compiler: Sequence[str], major: int) -> list[str]:
    """Takes cuBLAS and NVML's header from NVIDIA's Python packages if the toolkit lacks them, as a
    slim one does that relies on PyTorch's."""
    listing = "import nvidia; print(*nvidia.__path__, sep='\\n')"
    outputs = (output_of(python, "-c", listing) for python in ("python3", sys.executable))
    packages = [Path(line) for output in outputs for line in output.splitlines()]

    def find(pattern: str, name: str) -> Path:
        if found := [path for package in packages for path in package.glob(f"*/{pattern}")]:
            return found[0]
        raise Unavailable(f"the CUDA toolkit has no {name}")

    arguments, includes = [], []
    if not _has_header(compiler, "cublas_v2.h"):
        library = find(f"lib/libcublas.so.{major}", "cuBLAS")
        includes.append(library.parents[1] / "include")
        arguments += [
            f"-DCUDA_cublas_LIBRARY={library}",
            f"-DCUDA_cublasLt_LIBRARY={library.with_name(f'libcublasLt.so.{major}')}",
        ]
    if not _has_header(compiler, "nvml.h"):
        includes.append(find("include/nvml.h", "nvml.h").parent)
    if includes:
        arguments.append(f"-DPACELINE_CUDA_INCLUDES={';'.join(map(str, dict.fromkeys(includes)))}")
    return arguments


def rocm(gpus: Sequence[Gpu]) -> list[str]:
    if not (targets := sorted({gpu.architecture for gpu in gpus if gpu.architecture})):
        raise Unavailable("the amdgpu driver offers no GPU for compute")
    hipconfig = _tool("hipconfig", "ROCm", "/opt")
    if (version := _version(output_of(hipconfig, "--version"))) < _MIN_ROCM:
        raise Unavailable("llama.cpp needs ROCm {}.{}, not {}.{}".format(*_MIN_ROCM, *version))
    root = Path(output_of(hipconfig, "--rocmpath"))
    if not (root / "include/hipblas").exists():
        raise Unavailable("ROCm has no hipBLAS")
    # rocBLAS ends the process on a GPU that it has no kernels for.
    kernels = set(re.findall(r"gfx[0-9a-f]+", str(list(root.glob("lib*/rocblas/library/*")))))
    if kernels and (missing := set(targets) - kernels):
        raise Unavailable(f"rocBLAS has no kernels for {min(missing)}")
    return [
        "-DGGML_HIP=ON",
        f"-DCMAKE_HIP_COMPILER={output_of(hipconfig, '--hipclangpath')}/clang++",
        f"-DGPU_TARGETS={';'.join(targets)}",
    ]


def vulkan(gpus: Sequence[Gpu]) -> list[str]:
    if not shutil.which("glslc"):
        raise Unavailable("there is no glslc; install it, Vulkan's headers and SPIRV-Headers")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    sdk = [f"-I{folder}/include"] if (folder := os.environ.get("VULKAN_SDK")) else []
    for header in _VULKAN_HEADERS:
        if not _has_header([*compiler, *sdk], header):
            raise Unavailable(f"the compiler does not find {header}")
    return ["-DGGML_VULKAN=ON"]


class Backend(NamedTuple):
    makers: tuple[Maker, ...]
    arguments: Callable[[Sequence[Gpu]], list[str]]


# In order of preference.
BACKENDS = {
    "cuda": Backend(("NVIDIA",), cuda),
    "rocm": Backend(("AMD",), rocm),
    "metal": Backend(("Apple",), lambda gpus: ["-DGGML_METAL=ON"]),
    "vulkan": Backend(("NVIDIA", "AMD", "Intel"), vulkan),
}


def choose(gpus: Sequence[Gpu], wanted: str, cmake_args: str) -> Choice:
    if _NAMES_BACKEND.search(cmake_args):
        return Choice([])
    if wanted == "cpu":
        if sys.platform == "darwin":  # its CMakeLists.txt overrides -DGGML_METAL=OFF
            return Choice([], ["llama-cpp-python always builds Metal; `-dev none` picks the CPU."])
        return Choice([])
    if wanted == "auto":
        return _best(gpus)
    if wanted not in BACKENDS:
        raise Unavailable(f"it must be one of auto, cpu, {', '.join(BACKENDS)}")
    backend = BACKENDS[wanted]
    return Choice(backend.arguments([gpu for gpu in gpus if gpu.maker in backend.makers]))


def _best(gpus: Sequence[Gpu]) -> Choice:
    arguments, unused, reasons = [], gpus, []
    for name, backend in BACKENDS.items():
        if served := [gpu for gpu in gpus if gpu.maker in backend.makers]:
            try:
                arguments = backend.arguments(served)
            except Unavailable as reason:
                reasons.append(f"No {name} build: {reason}.")
                continue
            unused = [gpu for gpu in gpus if gpu not in served]
            break
    if not unused:
        return Choice(arguments, reasons and [*reasons, "Vulkan is used instead."])
    names = ", ".join(dict.fromkeys(gpu.name for gpu in unused))
    if arguments:
        advice = "LLAMA_BACKEND=vulkan builds for the GPUs of all makers."
    else:
        advice = "Models will run on the CPU. If you want that, set LLAMA_BACKEND=cpu."
    return Choice(arguments, [f"A GPU IS PRESENT AND WILL NOT BE USED: {names}.", *reasons, advice])


def _tool(name: str, toolkit: str, prefix: str) -> str:
    """Finds a program on the PATH, or where its toolkit is usually installed."""
    home = os.environ.get(f"{toolkit.upper()}_PATH", f"{prefix}/{toolkit.lower()}")
    if found := shutil.which(name) or shutil.which(name, path=f"{home}/bin"):
        return found
    raise Unavailable(f"there is no {name}; install the {toolkit} toolkit")


def _has_header(compiler: Sequence[str], header: str) -> bool:
    return bool(output_of(*compiler, "-M", "-x", "c++", "-include", header, os.devnull))


def _version(text: str) -> tuple[int, int]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def main(venv: Path, environment: Mapping[str, str]) -> None:
    path = venv / "llama-build.json"
    settings = {"format": "1", "LLAMA_BACKEND": "", "CMAKE_ARGS": ""}
    if path.exists():
        settings |= json.loads(path.read_text())
    settings |= {n: environment[n] for n in ("LLAMA_BACKEND", "CMAKE_ARGS") if n in environment}
    wanted = settings["LLAMA_BACKEND"].lower() or "auto"
    try:
        arguments, warnings = choose(present(), wanted, settings["CMAKE_ARGS"])
    except Unavailable as reason:
        sys.exit(f"paceline: cannot build for LLAMA_BACKEND={wanted}: {reason}")
    path.write_text(json.dumps(settings))
    if warnings:
        print("*" * 80, *(f"* {line}" for line in warnings), "*" * 80, sep="\n", file=sys.stderr)
    print(f"{shlex.join(arguments)} {settings['CMAKE_ARGS']}".strip())


if __name__ == "__main__":
    main(Path(sys.argv[1]), os.environ)
