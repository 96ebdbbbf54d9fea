"""Notices when the machine has a GPU and llama.cpp has none, which makes a worker far slower."""

from common.host.gpus import present
from worker.backend.llama import devices, rpc
from worker.config import ModelConfig


def describe_unused_gpus(config: ModelConfig) -> str | None:
    """Returns None if llama.cpp has a GPU of this machine, or if -dev chose the devices."""
    if config.devices is not None or not all(map(rpc.is_remote, devices.gpus())):
        return None
    names = ", ".join(dict.fromkeys(gpu.name for gpu in present()))
    if not names:
        return None
    return (
        f"A GPU IS PRESENT AND IS NOT USED: {names}. This llama.cpp was built without its backend, "
        "or could not start it; `make setup` says what is missing, and `-dev none` chooses the CPU"
    )
