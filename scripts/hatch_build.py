"""Compiles the CPU kernels whenever pip builds or installs Paceline. If that fails, the package is
made without them, and a worker says so when it starts."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(f"{self.root}/worker/backend/kernels/build.py")
        library = kernels["LIBRARY"]
        try:
            kernels["build"](library)
        except kernels["BuildError"] as error:
            self.app.display_warning(f"Paceline's CPU kernels are left out: {error}")
            return
        # The library does not link to Python, so one wheel serves every version.
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"].append(f"/{library.relative_to(Path(self.root))}")
