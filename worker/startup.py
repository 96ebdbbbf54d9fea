"""Loads and measures a worker's models, and logs how it will draft and cache."""

import functools
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec
from gguf import TokenType

from common.errors import DamagedModelError, SetupError
from common.host.memory import available_bytes
from common.model_file.gguf_header import GgufHeader
from common.model_file.samples import check_weights
from common.model_file.vocabulary import Vocabulary
from common.protocol.card import VISION, ModelCard
from common.protocol.messages import TAGS
from worker.backend.llama.model import LlamaModel
from worker.backend.output_check import check_output
from worker.backend.protocol import Limits
from worker.config import (
    Caching,
    Drafting,
    HeadConfig,
    ModelConfig,
    WorkerConfig,
    default_cache_bytes,
)
from worker.costs.calibration import COARSE_SIZES, FINE_SIZES, calibrate
from worker.costs.curve import CostCurve
from worker.engine.engine import EngineParts
from worker.engine.kv_admission import can_reuse_chunks
from worker.head_startup import load_head, warn_unused
from worker.kv.cache import PrefixCache
from worker.kv.host import HostTier
from worker.kv.pool import KvPool
from worker.sampling.grammar import Grammars
from worker.slots.slot import WorkerVocabulary
from worker.speculation.heads.headed_model import HeadedModel
from worker.vision_startup import load_vision

RECURRENT = "is recurrent, and -c, -b or -ub is too small for it to take back a rejected token"
_HOST_RESERVE_BYTES = 2**30  # of free memory, which the host tier always leaves
_COMPILING_THREADS = 2  # so that one slow grammar holds up no other
# Converters give a turn's tags either of these types.
_CONTROL_TYPES = TokenType.CONTROL, TokenType.USER_DEFINED

log = logging.getLogger(__name__)


def load(config: WorkerConfig) -> tuple[EngineParts, ModelCard]:
    header = GgufHeader.read(config.target.path)
    target, head = _load_target(config, header)
    drafting = possible_drafting(config.drafting, target.memory.limits)
    draft = _load_draft(config, target) if drafting else None
    log.info("target: %s", describe_model(config.target, target))
    longest = target.cells if config.target.is_stretched else target.trained_length or target.cells
    limit = min(target.cells, longest)
    vision = load_vision(config, target, limit)

    is_planned = drafting and not drafting.is_fixed
    pool = measured_pool(target, config.costs_folder, FINE_SIZES if is_planned else COARSE_SIZES)
    if head and drafting and (headed := load_head(head, target, drafting.max_length)):
        pool = KvPool(headed, pool.costs, pool.clock)
    draft_pool = measured_pool(draft, config.costs_folder, COARSE_SIZES) if draft else None
    host = _host_tier(config, (target, pool), (draft, draft_pool))
    if drafting is None:
        reason = f"the target {RECURRENT}" if config.drafting else "speculation is off"
        log.info("nothing will draft: %s", reason)
    else:
        log.info("%s", _describe_drafting(drafting, config.caching, pool, draft_pool))
    _explain_caching(config, host, target.memory.limits)

    parts = EngineParts(
        target=PrefixCache(pool, host),
        draft=PrefixCache(draft_pool, host) if draft_pool else None,
        drafting=drafting,
        vocabulary=load_worker_vocabulary(header),
        slot_count=config.target.sequences,
        caching=config.caching,
        vision=vision,
    )
    card = ModelCard.of(config.model_name, header, limit, config.chat_template)
    abilities = (*card.abilities, VISION) if vision else card.abilities
    return parts, msgspec.structs.replace(card, aliases=config.aliases, abilities=abilities)


def _load_target(config: WorkerConfig, header: GgufHeader) -> tuple[LlamaModel, HeadConfig | None]:
    """Loads the target, with any MTP layers that its head needs. Returns it with that head, unless
    it loads only without them."""
    load_target = functools.partial(load_checked, header=header, chat_template=config.chat_template)
    if not (config.head and config.has_own_head and config.drafting):
        return load_target(config.target), config.head
    try:
        return load_target(replace(config.target, loads_mtp=True)), config.head
    except DamagedModelError:
        raise
    except SetupError as error:
        target = load_target(replace(config.target, loads_mtp=False))
        warn_unused(config.head, error)
        return target, None


def load_checked(
    config: ModelConfig, header: GgufHeader | None = None, chat_template: str | None = None
) -> LlamaModel:
    """Loads a model, unless its files are damaged or its output is not numbers."""
    with ExitStack() as on_failure:
        model = on_failure.enter_context(closing(LlamaModel(config)))
        header = header or GgufHeader.read(config.path)
        check_weights(config.path, header)
        for path, _ in config.adapters:
            check_weights(path)
        check_output(model, config.path, _chat_tokens(header, chat_template))
        on_failure.pop_all()
    return model


def _chat_tokens(header: GgufHeader, template: str | None) -> list[int]:
    """Returns BOS, EOS and the template's control tokens, since damage to one fails every chat."""
    template = template or header.get("tokenizer.chat_template", "")
    texts, kinds = (header.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    ends = [header.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")]
    controls = [token for token, kind in enumerate(kinds) if kind in _CONTROL_TYPES]
    named = [token for token in controls if texts[token] and texts[token] in template]
    return list(dict.fromkeys(token for token in (*ends, *named) if token is not None))


def load_worker_vocabulary(header: GgufHeader) -> WorkerVocabulary:
    vocabulary = Vocabulary(header.without_leading_space())
    pieces = list(map(vocabulary.piece, range(vocabulary.size)))
    hidden = {token: vocabulary.text(token) for token, piece in enumerate(pieces) if not piece}
    tags = {token: text.encode() for token, text in hidden.items() if text in TAGS}
    spellings = {token: text.encode() for token, text in hidden.items()}
    grammars = Grammars(
        [tags.get(token, piece) for token, piece in enumerate(pieces)],
        vocabulary.end_tokens,
        functools.partial(vocabulary.tokenize, parse_control=False),
        ThreadPoolExecutor(_COMPILING_THREADS),
    )
    ends, suppressed = vocabulary.end_tokens, vocabulary.suppressed_tokens
    return WorkerVocabulary(pieces.__getitem__, ends, suppressed, tags, grammars, spellings)


def possible_drafting(drafting: Drafting | None, limits: Limits) -> Drafting | None:
    """Shortens drafts to what a recurrent target can take back. A longer draft than it can roll
    back costs a pass when it is rejected, so a fixed length is not left to run into that."""
    depth, checkpoints = limits.max_rollback, limits.checkpoints
    if drafting is None or depth is None or depth >= drafting.max_length:
        return drafting
    can_roll_back = depth >= max(drafting.min_length, 1)
    if can_roll_back and (drafting.is_fixed or not checkpoints):
        log.info("the target is recurrent: %d drafted tokens at most", depth)
        return replace(drafting, max_length=depth)
    if checkpoints:
        log.info(
            "the target is recurrent: a draft of over %d tokens needs one of its %d checkpoints "
            "in every slot, and a rejection then costs a pass",
            depth,
            checkpoints,
        )
    return drafting if checkpoints else None


def _host_tier(config: WorkerConfig, *models: tuple[LlamaModel | None, KvPool | None]) -> HostTier:
    def spare_bytes() -> int:
        """The system counts mapped weights and unused cells as available memory, but every pass
        needs the weights, and requests will come to need the cells."""
        return available_bytes() - sum(
            model.mapped_bytes + model.host_kv_bytes * pool.empty_cells // model.cells
            for model, pool in models
            if model and pool
        )

    capacity = config.caching.host_bytes
    if capacity is None:
        capacity = default_cache_bytes(spare_bytes())
    return HostTier(capacity, lambda: spare_bytes() - _HOST_RESERVE_BYTES)


def _explain_caching(config: WorkerConfig, host: HostTier, limits: Limits) -> None:
    if not (caching := config.caching).is_on:
        return log.info("the prompt cache is off")
    how = "in the pool" if limits.max_rollback is None else "as snapshots of the recurrent state"
    log.info("prompts are cached %s, and in up to %.0f MiB of RAM", how, host.capacity / 2**20)
    if caching.min_reused_chunk and not can_reuse_chunks(limits, config.target.sequences):
        cause = "-np leaves no spare sequence ids" if limits.can_shift else "the model cannot shift"
        log.warning("--cache-reuse is off: %s", cause)
    elif caching.min_reused_chunk:
        log.info("after an edit, chunks of %d tokens or more are reused", caching.min_reused_chunk)
    return None


def _load_draft(config: WorkerConfig, target: LlamaModel) -> LlamaModel | None:
    if config.draft is None:
        return None
    try:
        draft = load_checked(replace(config.draft, cells=config.draft.cells or target.cells))
    except DamagedModelError as error:
        log.warning("the draft model is not used: %s", error)
        return None
    limits = draft.memory.limits
    if limits.is_recurrent and limits.checkpoints < config.draft.sequences:
        log.warning("the draft model is not used: it %s", RECURRENT)
        draft.close()
        return None
    log.info("draft model: %s", describe_model(config.draft, draft))
    return draft


def measured_pool(model: LlamaModel, costs_folder: Path, batch_sizes: Sequence[int]) -> KvPool:
    clock = time.perf_counter
    found = calibrate(model, batch_sizes, clock, costs_folder, model.setup, model.gpu_slots)
    return KvPool(model, CostCurve(found.seconds, model.max_batch_size, found.device), clock)


def _describe_drafting(
    drafting: Drafting, caching: Caching, target: KvPool, draft: KvPool | None
) -> str:
    model = "the draft model" if draft else None
    costs = draft.costs if draft else None
    if isinstance(target.model, HeadedModel):
        follower = target.model.follower
        model, costs = f"the {follower.head.name} head", follower.costs.drafts
    matching = drafting.match_drafters(caching, has_model=model is not None)
    *others, last = [*matching, model] if model else matching
    drafters = f"{', '.join(others)} and {last}" if others else last
    if drafting.is_fixed:
        return f"{drafters} will propose {drafting.max_length} tokens a step"
    least = f"{drafting.min_length} to" if drafting.min_length else "up to"
    sure = drafting.min_confidence
    bounds = f"{least} {drafting.max_length} tokens a step"
    bounds += f", each with a confidence of {sure:g} or more" if sure else ""
    times = ", ".join(f"{1000 * target.costs.seconds(size):.1f}" for size in (1, 2, 4, 8))
    return (
        f"{drafters} will propose {bounds}, "
        f"when that pays: a pass takes {times} ms for 1, 2, 4 and 8 tokens"
        + (f", and the draft's {1000 * costs.seconds(1):.1f} ms" if costs else "")
    )


def describe_model(config: ModelConfig, model: LlamaModel) -> str:
    windowed = model.memory.limits.window_cells
    return (
        f"{config.path} on {', '.join(model.device_names)}, {config.threads} threads, "
        f"{model.cells} KV cells (K {config.key_type}, V {config.value_type}), "
        f"flash attention {config.flash_attention}, {model.max_batch_size} tokens a batch"
        + (f", {windowed} cells in windowed layers" if windowed else "")
        + "".join(f", adapter {path.name} at {scale:g}" for path, scale in config.adapters)
    )
