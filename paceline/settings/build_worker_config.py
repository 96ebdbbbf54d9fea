"""Builds the config that a worker or a drafter runs with, and fetches the models that it names."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from common.errors import DamagedModelError, SetupError
from common.host.cores import usable_cores
from common.model_file.gguf_header import GgufHeader
from paceline.models.head_search import HeadSearch, refuse_as_model
from paceline.models.projectors import own_projector, pull_projector
from paceline.models.pull import packaged_template, pull
from paceline.models.reference import Reference, parse_reference
from paceline.settings.chat_template import chosen_template, read_template
from paceline.settings.drafter_choice import Chosen, choose_drafter
from paceline.settings.embedding import as_embedder
from paceline.settings.model import DeviceSettings, TuningSettings
from paceline.settings.model_names import model_name, model_names
from paceline.settings.worker import DEFAULT_DRAFT, DEFAULT_TARGET, DrafterSettings, WorkerSettings
from worker.backend.llama import devices, rpc
from worker.config import (
    DEFAULT_CELLS,
    USUAL_ROLLBACK_STATES,
    Caching,
    Drafting,
    Fitting,
    HeadConfig,
    ModelConfig,
    Placement,
    ProjectorConfig,
    WorkerConfig,
    draft_checkpoints,
    expert_patterns,
)
from worker.draft_server.sequences import MAX_TREE_SEQUENCES

_UNQUANTIZED = ("f32", "f16", "bf16")
_ROPE_SCALINGS = {"none": 0, "linear": 1, "yarn": 2}  # llama.cpp's numbers
# llama.cpp has 256 sequence ids, and a sliding-window model needs two for each sequence.
_MAX_DRAFTER_SEQUENCES = 128
_DRAFTER_OUTPUTS = 128
_MIN_OUTPUTS = 32  # of the target: a pass scores no more tokens of a prompt for `echo`

_Overrides = tuple[tuple[str, str], ...]

log = logging.getLogger(__name__)


def worker_config(settings: WorkerSettings, cache: Path) -> WorkerConfig:
    """Checks the settings, and only then fetches the models, which may take minutes.
    Under `-md auto` the result has no draft model: `with_best_draft` adds it. What the flags leave
    open is as under `--fit off`, until `paceline.memory_report.planned` fits it."""
    target_reference = parse_reference(settings.reference or DEFAULT_TARGET)
    if (draft_text := settings.draft_reference) and draft_text != "auto":
        parse_reference(draft_text)
    drafting = _drafting(settings)
    rpc.connect(settings.rpc_servers)
    _check(settings)
    chat_template = chosen_template(settings.chat_template, settings.chat_template_file)

    longest_draft = drafting.max_length if drafting else 0
    path = pull(target_reference, cache, settings)
    refuse_as_model(path)
    chat_template = chat_template or read_template(packaged_template(target_reference, path))
    cells = DEFAULT_CELLS if settings.cells is None else settings.cells
    depth = settings.rollback_states
    target = replace(
        _model_config(settings, path, cells, settings.slots),
        max_outputs=max(settings.slots * (1 + longest_draft), _MIN_OUTPUTS),
        caches_prompts=not settings.no_cache,
        shifts_cells=settings.cache_reuse > 0,
        rollback_states=min(longest_draft, USUAL_ROLLBACK_STATES if depth is None else depth),
        checkpoints=1 if drafting else 0,
        snapshots=settings.state_snapshots,
        rope=_rope(settings),
        adapters=_adapters(settings),
    )
    config = WorkerConfig(
        model_name=model_name(settings),
        aliases=tuple(model_names(settings)[1:]),
        target=target,
        draft=None,
        drafting=drafting,
        caching=_caching(settings),
        costs_folder=cache / "costs",
        fitting=_fitting(settings),
        chat_template=chat_template,
    )
    if embedder := as_embedder(settings, target, settings.cells):
        return _for_embedding(config, embedder, settings)
    config = replace(config, projector=_projector(settings, target_reference, path, cache))
    try:
        search = HeadSearch(target_reference, path, cache, settings)
        if drafting and (chosen := choose_drafter(settings, search)):
            return configure_drafter(config, settings, chosen)
    except DamagedModelError as error:
        log.warning("the draft model is not used: %s", error)
    return config


def _projector(
    settings: WorkerSettings, reference: Reference, model: Path, cache: Path
) -> ProjectorConfig | None:
    if settings.no_projector:
        return None
    if settings.projector:
        path: Path | None = pull_projector(parse_reference(settings.projector), cache, settings)
    else:
        path = own_projector(reference, model, cache, settings)
    if not path:
        return None
    return ProjectorConfig(
        path=path,
        is_named=bool(settings.projector),
        offloads=not settings.no_projector_offload,
        min_tokens=settings.image_min_tokens,
        max_tokens=settings.image_max_tokens,
        cache_bytes=settings.image_cache_mib * 2**20,
    )


def _for_embedding(
    config: WorkerConfig, target: ModelConfig, settings: WorkerSettings
) -> WorkerConfig:
    if settings.draft_reference not in (None, "auto"):
        log.warning("the draft model is not used: %s generates no text", config.model_name)
    if settings.projector:
        log.warning("--mmproj is not used: %s embeds only text here", config.model_name)
    fitting = replace(config.fitting, context=False)
    return replace(config, target=target, drafting=None, caching=Caching(), fitting=fitting)


def configure_drafter(
    config: WorkerConfig, settings: WorkerSettings, chosen: Chosen
) -> WorkerConfig:
    """Adds a draft model or a head to a config that has neither."""
    target = config.target
    model = draft_config(settings, target, chosen.path)
    if chosen.kind is None:
        return replace(config, draft=model)
    model = replace(model, cells=0)
    if chosen.kind in ("mtp", "gemma4"):  # these were trained with the target's positions
        model = replace(model, rope=target.rope)
    if chosen.kind == "gemma4":  # it reads the target's KV
        model = replace(model, key_type=target.key_type, value_type=target.value_type)
    if chosen.path == target.path:
        if _places_drafter(settings):
            log.warning("the MTP head is a layer of the target, and is placed with that")
        target = replace(target, loads_mtp=True)
        model = replace(model, **target.weights_placement)
    fitting = replace(config.fitting, head=chosen.is_optional and settings.fits)
    head = HeadConfig(kind=chosen.kind, model=model)
    return replace(config, target=target, head=head, fitting=fitting)


def _places_drafter(settings: WorkerSettings) -> bool:
    flags = settings.draft_gpu_layers, settings.draft_devices, settings.draft_overrides
    return any(flag is not None for flag in flags)


def _fitting(settings: WorkerSettings) -> Fitting:
    """Leaves to the fit what no flag has settled."""
    if not settings.fits:
        return Fitting()
    by_layers = settings.split_mode in ("layer", "none")
    layers = by_layers and settings.gpu_layers is None
    return Fitting(
        context=settings.cells is None,
        layers=layers,
        experts=layers and not settings.cpu_moe and settings.cpu_moe_layers is None,
        split=settings.split_mode == "layer" and not (settings.tensor_split or settings.main_gpu),
        draft=by_layers and not _places_drafter(settings) and settings.tensor_split is None,
        rollback_states=settings.rollback_states is None,
        snapshots=settings.state_snapshots is None,
        min_cells=settings.fit_cells,
    )


def draft_server_config(settings: DrafterSettings, cache: Path) -> ModelConfig:
    reference = parse_reference(settings.reference or DEFAULT_DRAFT)
    _check_value_type("-ctv", settings.value_type, settings)
    rpc.connect(settings.rpc_servers)
    _check_devices(settings.devices, settings.overrides)
    batch = min(settings.batch_size, settings.micro_batch_size, settings.cells or 2**31)
    sequences = max(
        min(settings.slots * MAX_TREE_SEQUENCES, _MAX_DRAFTER_SEQUENCES, batch), settings.slots
    )
    path = pull(reference, cache, settings)
    refuse_as_model(path)
    config = _model_config(settings, path, settings.cells, sequences)
    return replace(config, max_outputs=_DRAFTER_OUTPUTS, caches_prompts=True)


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
        gpu_layers=_or_all(settings.gpu_layers),
        devices=settings.devices,
        tensor_split=settings.tensor_split,
        batch_threads=settings.batch_threads,
        swa_full=settings.swa_full,
        offloads_kv=not settings.no_kv_offload,
        placement=Placement(
            overrides=_overrides(settings.overrides, settings.cpu_moe, settings.cpu_moe_layers),
            split_mode=settings.split_mode,
            main_gpu=settings.main_gpu,
            is_mapped=not settings.no_mmap,
            is_locked=settings.mlock,
            repacks=not settings.no_repack,
        ),
    )


def _or_all(gpu_layers: int | None) -> int:
    return -1 if gpu_layers is None else gpu_layers


def _overrides(given: _Overrides | None, all_experts: bool, layers: int | None) -> _Overrides:
    """Joins -ot, -cmoe and -ncmoe. -ot comes first, since the first match of a tensor applies."""
    patterns = expert_patterns(None if all_experts else layers or 0)
    return (*(given or ()), *((pattern, devices.HOST) for pattern in patterns))


def _rope(settings: TuningSettings) -> tuple[tuple[str, float], ...]:
    fields = {
        name: value
        for name, value in vars(settings).items()
        if name.startswith(("rope_freq", "yarn_"))
    }
    if settings.rope_scale:
        fields["rope_freq_scale"] = 1 / settings.rope_scale
    fields["rope_scaling_type"] = _ROPE_SCALINGS.get(settings.rope_scaling or "")
    return tuple((name, value) for name, value in fields.items() if value is not None)


def _adapters(settings: TuningSettings) -> tuple[tuple[Path, float], ...]:
    return (*((path, 1.0) for path in settings.loras or ()), *(settings.scaled_loras or ()))


def _caching(settings: WorkerSettings) -> Caching:
    mib = settings.cache_ram
    host_bytes = None if mib is None else math.inf if mib < 0 else mib * 2**20
    return Caching(
        is_on=not settings.no_cache, host_bytes=host_bytes, min_reused_chunk=settings.cache_reuse
    )


def _drafting(settings: WorkerSettings) -> Drafting | None:
    flag, longest = "--draft-max", settings.draft_max
    if isinstance(settings.speculate, int):
        flag, longest = "--speculate", settings.speculate
    if settings.speculate == "off" or not (longest and settings.spec_type.names):
        return None
    if settings.draft_min > longest:
        raise SetupError(f"--draft-min {settings.draft_min} is above {flag} {longest}")
    return Drafting(
        max_length=longest,
        min_length=settings.draft_min,
        min_confidence=settings.draft_p_min,
        is_fixed=settings.speculate != "auto",
    )


def draft_config(settings: WorkerSettings, target: ModelConfig, path: Path) -> ModelConfig:
    """Returns the config of a draft model or head, derived from the target's."""
    overrides = _overrides(
        settings.draft_overrides, settings.draft_cpu_moe, settings.draft_cpu_moe_layers
    )
    own_devices = settings.draft_devices is not None
    return replace(
        target,
        path=path,
        cells=settings.draft_cells,
        shifts_cells=False,
        rollback_states=0,
        checkpoints=draft_checkpoints(settings.slots, target.rollback_states),
        max_outputs=settings.slots,
        key_type=settings.draft_key_type or settings.key_type,
        value_type=settings.draft_value_type or settings.value_type,
        gpu_layers=_or_all(settings.draft_gpu_layers),
        devices=settings.draft_devices if own_devices else settings.devices,
        # -ts refers to the target's devices.
        tensor_split=None if own_devices else settings.tensor_split,
        placement=replace(
            target.placement,
            overrides=overrides,
            main_gpu=0 if own_devices else settings.main_gpu,
            is_mapped=False,  # or a write to a mere draft model's file could crash the worker
        ),
        threads=settings.draft_threads or target.threads,
        batch_threads=settings.draft_batch_threads
        or settings.draft_threads
        or target.batch_threads,
        micro_batch_size=settings.draft_micro_batch_size or target.micro_batch_size,
        rope=(),
        adapters=(),
        loads_mtp=False,
    )


def _check(settings: WorkerSettings) -> None:
    if settings.projector and not settings.no_projector:
        parse_reference(settings.projector)
    if (settings.image_min_tokens or 0) > (settings.image_max_tokens or math.inf):
        raise SetupError("--image-min-tokens is above --image-max-tokens")
    if 0 < settings.draft_cells < settings.slots:
        raise SetupError(f"-cd {settings.draft_cells} is under a cell for each of -np's slots")
    _check_value_type("-ctv", settings.value_type, settings)
    _check_devices(settings.devices, settings.overrides)
    _check_value_type("-ctvd", settings.draft_value_type, settings)
    _check_devices(settings.draft_devices, settings.draft_overrides)
    for path, _ in _adapters(settings):
        GgufHeader.read(path)


def _check_devices(names: tuple[str, ...] | None, overrides: _Overrides | None) -> None:
    if names:
        devices.select(names)
    for _, device in overrides or ():
        devices.buffer_type(device)


def _check_value_type(flag: str, kind: str | None, settings: DeviceSettings) -> None:
    if settings.flash_attention == "off" and kind and kind not in _UNQUANTIZED:
        raise SetupError(f"{flag} {kind} needs flash attention, which -fa off forbids")
