"""From a worker's or drafter's settings to its configuration: fetches models, fills in the rest."""

import math
import os
from dataclasses import replace
from pathlib import Path

import psutil

from common.errors import RequestError, SetupError
from common.gguf_header import GgufHeader
from gateway.prompt.template import ChatTemplate
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings import (
    DEFAULT_DRAFT,
    DEFAULT_TARGET,
    DeviceSettings,
    DrafterSettings,
    WorkerSettings,
)
from worker.config import Caching, Drafting, ModelConfig, WorkerConfig
from worker.drafter.lanes import MOST_LANES
from worker.llama import devices
from worker.speculation.pairing import check_pair

_UNQUANTIZED = ("f32", "f16", "bf16")
_MOST_UNDO_STATES = 3
_MOST_LANE_IDS = 128  # a sliding-window model needs two ids for each, of llama.cpp's 256
_DRAFTER_OUTPUTS = 128


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, [allowed, psutil.cpu_count(logical=False)]), default=1)


def model_name(settings: WorkerSettings) -> str:
    return _as_text(settings.alias) if settings.alias else name_of(settings.model or DEFAULT_TARGET)


def name_of(reference: str) -> str:
    return _as_text(parse_reference(reference).name)


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8, but JSON must."""
    return os.fsencode(name).decode(errors="replace")


def draft_reference(settings: WorkerSettings) -> str | None:
    return settings.draft_model or (None if settings.model else DEFAULT_DRAFT)


def worker_config(settings: WorkerSettings, cache: Path) -> WorkerConfig:
    """All that can be refused without a model is, before a download that may take minutes."""
    target_reference = parse_reference(settings.model or DEFAULT_TARGET)
    draft_text = draft_reference(settings)
    draft_source = parse_reference(draft_text) if draft_text else None
    drafting = _drafting(settings)
    _check(settings)
    chat_template = _chat_template(settings.chat_template_file)

    target = replace(
        _model_config(settings, pull(target_reference, cache), settings.cells, settings.slots),
        max_outputs=settings.slots * (1 + (drafting.longest if drafting else 0)),
        keeps_texts=not settings.no_cache,
        shifts_cells=settings.cache_reuse > 0,
        undo_states=min(drafting.longest, _MOST_UNDO_STATES) if drafting else 0,
    )
    draft = None
    if draft_source and drafting:
        draft = _draft_config(settings, target, pull(draft_source, cache))
    return WorkerConfig(
        model_name=model_name(settings),
        target=target,
        draft=draft,
        drafting=drafting,
        caching=_caching(settings),
        costs_folder=cache / "costs",
        chat_template=chat_template,
    )


def drafter_config(settings: DrafterSettings, cache: Path) -> ModelConfig:
    reference = parse_reference(settings.model)
    _check_devices(settings)
    rows = min(settings.batch_size, settings.micro_batch_size, settings.cells or 2**31)
    sequences = max(min(settings.slots * MOST_LANES, _MOST_LANE_IDS, rows), settings.slots)
    config = _model_config(settings, pull(reference, cache), settings.cells, sequences)
    return replace(config, max_outputs=_DRAFTER_OUTPUTS, keeps_texts=True)


def _model_config(settings: DeviceSettings, path: Path, cells: int, sequences: int) -> ModelConfig:
    return ModelConfig(
        path=path,
        cells=cells,
        sequences=sequences,
        max_outputs=sequences,
        batch_size=settings.batch_size,
        micro_batch_size=settings.micro_batch_size,
        threads=settings.threads or usable_cores(),
        flash_attention=settings.flash_attention,
        key_type=settings.key_type,
        value_type=settings.value_type,
        gpu_layers=settings.gpu_layers,
        devices=settings.devices,
        tensor_split=settings.tensor_split,
    )


def _chat_template(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        source = path.read_text(encoding="utf-8-sig")
        ChatTemplate(source, "", "")
    except OSError as error:
        raise SetupError(f"cannot read the chat template {path}: {error.strerror}") from None
    except (UnicodeDecodeError, RequestError) as error:
        raise SetupError(f"cannot use {path}: {error}") from None
    if not source.strip():
        raise SetupError(f"the chat template {path} is empty")
    return source


def _caching(settings: WorkerSettings) -> Caching:
    mib = settings.cache_ram
    host_bytes = None if mib is None else math.inf if mib < 0 else mib * 2**20
    return Caching(
        is_on=not settings.no_cache, host_bytes=host_bytes, least_reused_chunk=settings.cache_reuse
    )


def _drafting(settings: WorkerSettings) -> Drafting | None:
    flag, longest = "--draft-max", settings.draft_max
    if isinstance(settings.speculate, int):
        flag, longest = "--speculate", settings.speculate
    if settings.speculate == "off" or not longest:
        return None
    if settings.draft_min > longest:
        raise SetupError(f"--draft-min {settings.draft_min} is above {flag} {longest}")
    return Drafting(
        longest=longest,
        shortest=settings.draft_min,
        least_confidence=settings.draft_p_min,
        is_fixed=settings.speculate != "auto",
    )


def _draft_config(settings: WorkerSettings, target: ModelConfig, path: Path) -> ModelConfig:
    check_pair(GgufHeader.read(target.path), GgufHeader.read(path))
    own_devices = settings.draft_devices is not None
    return replace(
        target,
        path=path,
        cells=settings.draft_cells,
        shifts_cells=False,
        undo_states=0,
        max_outputs=settings.slots,
        key_type=settings.draft_key_type or settings.key_type,
        value_type=settings.draft_value_type or settings.value_type,
        gpu_layers=settings.draft_gpu_layers,
        devices=settings.draft_devices if own_devices else settings.devices,
        # The split's parts stand for the target's devices.
        tensor_split=None if own_devices else settings.tensor_split,
    )


def _check(settings: WorkerSettings) -> None:
    if 0 < settings.draft_cells < settings.slots:
        raise SetupError(f"-cd {settings.draft_cells} is under a cell for each of -np's slots")
    _check_devices(settings)
    _check_value_type("-ctvd", settings.draft_value_type, settings)
    if settings.draft_devices:
        devices.select(settings.draft_devices)


def _check_devices(settings: DeviceSettings) -> None:
    _check_value_type("-ctv", settings.value_type, settings)
    if settings.devices:
        devices.select(settings.devices)


def _check_value_type(flag: str, kind: str | None, settings: DeviceSettings) -> None:
    if settings.flash_attention == "off" and kind and kind not in _UNQUANTIZED:
        raise SetupError(f"{flag} {kind} needs flash attention, which -fa off forbids")
