"""Divides the cores, GPUs and RPC servers among the workers of `up --workers N`."""

from collections.abc import Sequence
from dataclasses import replace

from common.errors import SetupError
from common.host.cores import usable_cores
from paceline.settings.worker import WorkerSettings
from worker.backend.llama import devices, rpc


def shares(settings: WorkerSettings, workers: int) -> list[WorkerSettings]:
    """Returns each worker's settings. If a flag places tensors on GPUs, all get every local GPU.
    Each gets RPC servers of its own, and flags name their devices from RPC0 in each worker."""
    cores, servers = share_cores(usable_cores(), workers), _share_servers(settings, workers)
    result = [
        replace(settings, threads=settings.threads or count, rpc_servers=its)
        for count, its in zip(cores, servers, strict=True)
    ]
    names_gpus = any(device.upper() != devices.HOST for _, device in settings.overrides or ())
    if workers == 1 or settings.tensor_split or settings.main_gpu or names_gpus:
        return result
    named = settings.devices and [name for name in settings.devices if not rpc.is_remote(name)]
    if len(gpus := [name for name in devices.select(named) if not rpc.is_remote(name)]) < 2:
        return result
    pairs = zip(result, share_gpus(gpus, workers), strict=True)
    return [replace(each, devices=(*_remote_devices(each), *its)) for each, its in pairs]


def _share_servers(settings: WorkerSettings, workers: int) -> list[tuple[str, ...] | None]:
    if not (servers := settings.rpc_servers):
        return [None] * workers
    if len(servers) < workers:
        raise SetupError(
            f"an RPC server serves one worker, so --workers {workers} needs at least {workers} "
            f"in --rpc, not {len(servers)}"
        )
    return [tuple(its) for its in share_gpus(servers, workers)]


def _remote_devices(share: WorkerSettings) -> list[str]:
    if share.devices is not None:
        return list(filter(rpc.is_remote, share.devices))
    rpc.connect(share.rpc_servers)
    return list(rpc.devices())


def share_cores(cores: int, workers: int) -> list[int]:
    return [max(cores // workers + (n < cores % workers), 1) for n in range(workers)]


def share_gpus(gpus: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Gives each worker adjacent GPUs, or one in round-robin order if there are too few."""
    if workers >= len(gpus):
        return [[gpus[n % len(gpus)]] for n in range(workers)]
    return [gpus[n * len(gpus) // workers : (n + 1) * len(gpus) // workers] for n in range(workers)]


def variables_of_share(share: WorkerSettings) -> dict[str, str]:
    lists = {"PACELINE_DEVICE": share.devices, "PACELINE_RPC": share.rpc_servers}
    given = {variable: ",".join(names) for variable, names in lists.items() if names}
    return {"PACELINE_THREADS": str(share.threads)} | given
