"""Finds the machine's GPUs without starting any of them. It uses only the standard library, since
the build asks before anything is installed."""

import platform
import re
import subprocess
from pathlib import Path
from typing import Literal, NamedTuple

Maker = Literal["NVIDIA", "AMD", "Intel", "Apple"]

_PCI_MAKERS: dict[int, Maker] = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel"}
_PCI_DISPLAY_CLASS = 0x03
_INTEL_INTEGRATED_ADDRESS = "0000:00:02.0"
# The graphics in AMD's desktop processors have two compute units, and are meant for a display.
_MIN_COMPUTE_UNITS = 4
# nvidia-smi prints [N/A] for a field that a driver does not know, and warnings between its rows.
_NVIDIA_ROW = re.compile(r"^(.+), (?:(\d+)\.(\d+)|\[?N/A\]?), (?:(\d+)\.\S+|\[?N/A\]?)$", re.M)


class Gpu(NamedTuple):
    maker: Maker
    name: str
    # What a compiler calls it, such as 89 or gfx1100. It is empty if no compute driver runs it.
    architecture: str = ""
    driver_version: int = 0  # NVIDIA's major version, or 0 if it is unknown


def present(sysfs: Path = Path("/sys")) -> list[Gpu]:
    """Returns the GPUs that could run a model, without the small ones inside processors."""
    if platform.system() == "Darwin":
        return [Gpu("Apple", "Apple's GPU")] if platform.machine() == "arm64" else []
    nvidia, amd = _nvidia(), _amd(sysfs)
    known = {gpu.maker for gpu in (*nvidia, *amd)}
    large_amd = [gpu for gpu, units in amd.items() if units >= _MIN_COMPUTE_UNITS]
    return [*nvidia, *large_amd, *(gpu for gpu in _on_pci(sysfs) if gpu.maker not in known)]


def output_of(*command: str | Path) -> str:
    """Returns what a program prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=30
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _nvidia() -> list[Gpu]:
    """Asks the driver, which also answers in a container and under WSL."""
    fields = "--query-gpu=name,compute_cap,driver_version"
    listing = output_of("nvidia-smi", fields, "--format=csv,noheader")
    return [
        Gpu("NVIDIA", name, major + minor, int(driver or 0))
        for name, major, minor, driver in _NVIDIA_ROW.findall(listing)
    ]


def _amd(sysfs: Path) -> dict[Gpu, int]:
    """Returns each kind of GPU that AMD's compute driver runs, with its compute units."""
    gpus = {}
    for path in sorted(sysfs.glob("class/kfd/kfd/topology/nodes/*/properties")):
        try:
            words = path.read_text().split()
        except OSError:  # a container may not read the nodes of GPUs that it was not given
            continue
        node = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        if version := node.get("gfx_target_version"):  # a CPU's node has 0
            target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            gpus[Gpu("AMD", f"AMD {target}", target)] = node["simd_count"] // node["simd_per_cu"]
    return gpus


def _on_pci(sysfs: Path) -> list[Gpu]:
    gpus = []
    for device in sorted(sysfs.glob("bus/pci/devices/*")):
        try:
            vendor, kind = (int((device / name).read_text(), 16) for name in ("vendor", "class"))
        except OSError:  # a sandbox may list a device without its files
            continue
        maker = _PCI_MAKERS.get(vendor)
        if maker and kind >> 16 == _PCI_DISPLAY_CLASS and device.name != _INTEL_INTEGRATED_ADDRESS:
            gpus.append(Gpu(maker, f"the {maker} GPU at {device.name}"))
    return gpus
