"""The devices that this process can put layers on: its GPUs, and those of its RPC servers.

Listing and choosing GPUs leaves them untouched. Asking for one's memory opens a context on it, so
that is done only for those that are named.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from common.errors import SetupError
from common.model_file.vocabulary import start_backends
from worker.backend.llama import ggml, rpc
from worker.config import ModelConfig

HOST = "CPU"


class Gpu(NamedTuple):
    """A GPU of this machine, as one of llama.cpp's backends sees it."""

    name: str
    handle: int
    backend: int
    is_integrated: bool


def _registered() -> list[int]:
    start_backends()
    return [ggml.device_at(index) for index in range(ggml.device_count())]


def _local_gpus() -> list[Gpu]:
    return [
        Gpu(ggml.device_name(each).decode(), each, ggml.device_registry(each), kind != ggml.GPU)
        for each in _registered()
        if (kind := ggml.device_type(each)) in (ggml.GPU, ggml.INTEGRATED_GPU)
    ]


def _nameable() -> dict[str, int]:
    return rpc.devices() | {gpu.name: gpu.handle for gpu in _local_gpus()}


def worth_using(found: Sequence[Gpu], bus_id: Callable[[int], bytes | None]) -> list[Gpu]:
    """Chooses as llama.cpp does: each discrete GPU once, under the first backend that has it, or
    if there is none, the integrated GPUs of the first backend that has any."""
    discrete = [gpu for gpu in found if not gpu.is_integrated]
    if not discrete:
        return [gpu for gpu in found if gpu.backend == found[0].backend]
    if len({gpu.backend for gpu in discrete}) == 1:
        return discrete  # there can be no duplicates, and asking for an id opens a context
    by_id: dict[bytes | int, Gpu] = {}
    for gpu in discrete:
        by_id.setdefault(bus_id(gpu.handle) or gpu.handle, gpu)
    return list(by_id.values())


def gpus() -> dict[str, int]:
    """The handle of each GPU that is used when none is named. Remote ones come first, so that the
    output layer is local if any is, and logits do not cross the network."""
    local = worth_using(_local_gpus(), lambda handle: ggml.properties(handle).bus_id)
    return rpc.devices() | {gpu.name: gpu.handle for gpu in local}


def cpu() -> int:
    return next(each for each in _registered() if ggml.device_type(each) == ggml.CPU)


def select(names: Iterable[str] | None) -> dict[str, int]:
    """The named GPUs in the order given, or the usual ones for None."""
    if names is None:
        return gpus()
    present = _nameable()
    spelling = {name.lower(): name for name in present}
    chosen = {}
    for name in names:
        if name.lower() not in spelling:
            choices = ", ".join([*present, "none (the CPU)"])
            hint = "; --rpc adds remote ones" if rpc.is_remote(name) and not rpc.devices() else ""
            raise SetupError(f"there is no device {name!r}; this build has: {choices}{hint}")
        chosen[spelling[name.lower()]] = present[spelling[name.lower()]]
    return chosen


def for_layers(config: ModelConfig) -> dict[str, int]:
    """The GPUs that share a model's layers: those of -dev, or under `-sm none` the main one."""
    chosen, main = select(config.devices), config.placement.main_gpu
    if chosen and main >= len(chosen):
        raise SetupError(f"-mg {main} counts from 0, and there are {len(chosen)} GPUs")
    if chosen and config.placement.split_mode == "none":
        return dict([list(chosen.items())[main]])
    return chosen


def holding_layers(config: ModelConfig) -> list[str]:
    """The names of the GPUs that have a model's layers, or else the host's."""
    gpus = for_layers(config)
    return list(gpus) if gpus and config.gpu_layers else [HOST]


def used_by(*configs: ModelConfig | None) -> list[str]:
    """The names of the GPUs that these models may put anything on."""
    return list({name: None for config in configs if config for name in for_layers(config)})


def free_bytes(names: Iterable[str] | None = None) -> dict[str, int]:
    """The free memory of each of these GPUs that reports it. It opens a context on each."""
    reports = {name: ggml.properties(handle) for name, handle in select(names).items()}
    return {name: report.free for name, report in reports.items() if report.total}


def shares_host_memory(name: str) -> bool:
    """Whether a GPU's memory is this machine's RAM, as an integrated one's or Apple's is."""
    (handle,) = select([name]).values()
    is_apple = name.startswith("MTL") and _description(handle).startswith("Apple")
    return is_apple or ggml.device_type(handle) == ggml.INTEGRATED_GPU


def can_split_rows(handle: int) -> bool:
    backend = ggml.device_registry(handle)
    return bool(ggml.registry_function(backend, b"ggml_backend_split_buffer_type"))


def buffer_type(device: str) -> int:
    """The handle of ggml's default buffer type for a GPU, or for the CPU."""
    if device.upper() == HOST:
        return int(ggml.host_buffer_type())
    return int(ggml.device_buffer_type(*select([device]).values()))


def describe_gpus() -> list[str]:
    present, usual = _nameable(), gpus()
    free = free_bytes(present)
    return [
        f"{name}: {_description(handle)} ({free.get(name, 0) // 2**20} MiB free)"
        + ("" if name in usual else ", integrated or listed twice: used only if -dev names it")
        for name, handle in present.items()
    ]


def place_of(buffer_type: int) -> tuple[str, bool]:
    """The device whose memory a buffer type takes, and whether weights in it stay in their
    file's mapping. Those that a CPU kernel repacks do not."""
    if ggml.buffer_type_is_host(buffer_type):
        return HOST, True
    names = {handle: name for name, handle in _nameable().items()}
    return names.get(ggml.buffer_type_device(buffer_type), HOST), False


def tensor_shares(buffer_type: int, config: ModelConfig) -> dict[str, float]:
    """Each GPU's share of the tensors in a buffer type of `-sm tensor`, or nothing for another."""
    device = ggml.buffer_type_device(buffer_type)
    if not device or ggml.device_type(device) != ggml.META:
        return {}
    names = list(for_layers(config))
    parts = config.tensor_split or [1.0] * len(names)
    shares = {name: part / sum(parts) for name, part in zip(names, parts, strict=False)}
    return dict.fromkeys(names, 0.0) | shares


def hardware() -> list[str]:
    """The make and model of every device, the CPU included. A remote one has only its address."""
    return [_description(handle) for handle in (*_registered(), *rpc.devices().values())]


def _description(handle: int) -> str:
    return str(ggml.device_description(handle).decode(errors="replace"))
