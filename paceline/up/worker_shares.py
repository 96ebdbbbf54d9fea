"""Divides a machine's cores and GPUs among the workers of `up --workers N`."""

from collections.abc import Sequence
from dataclasses import replace

from common.host.cores import usable_cores
from paceline.settings.worker import WorkerSettings
from worker.backend.llama import devices


def shares(settings: WorkerSettings, workers: int) -> list[WorkerSettings]:
    """Returns each worker's settings. If a flag places tensors on GPUs, all get every GPU."""
    cores = share_cores(usable_cores(), workers)
    result = [replace(settings, threads=settings.threads or count) for count in cores]
    names_gpus = any(device.upper() != devices.HOST for _, device in settings.overrides or ())
    if workers == 1 or settings.tensor_split or settings.main_gpu or names_gpus:
        return result
    if len(gpus := list(devices.select(settings.devices))) < 2:
        return result
    pairs = zip(result, share_gpus(gpus, workers), strict=True)
    return [replace(each, devices=tuple(its)) for each, its in pairs]


def share_cores(cores: int, workers: int) -> list[int]:
    return [max(cores // workers + (n < cores % workers), 1) for n in range(workers)]


def share_gpus(gpus: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Gives each worker adjacent GPUs, or one in round-robin order if there are too few."""
    if workers >= len(gpus):
        return [[gpus[n % len(gpus)]] for n in range(workers)]
    return [gpus[n * len(gpus) // workers : (n + 1) * len(gpus) // workers] for n in range(workers)]


def as_variables(share: WorkerSettings) -> dict[str, str]:
    gpus = {"PACELINE_DEVICE": ",".join(share.devices)} if share.devices else {}
    return {"PACELINE_THREADS": str(share.threads)} | gpus
