"""Builds a worker's engine: loads its models, measures them, and says what will draft."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from common.card import ModelCard
from common.gguf_header import GgufHeader
from common.vocabulary import Vocabulary
from worker.calibration import COARSE_ROWS, FINE_ROWS, calibrate
from worker.config import Drafting, ModelConfig, WorkerConfig
from worker.costs import CostCurve
from worker.engine import Engine
from worker.kv import KvPool
from worker.llama.model import LlamaModel
from worker.slot import Lexicon
from worker.speculation.speculator import Speculator

_RECURRENT = "is recurrent, and cannot take back a rejected token"

log = logging.getLogger(__name__)


def load(config: WorkerConfig) -> tuple[Engine, ModelCard]:
    header = GgufHeader.read(config.target.path)
    target = LlamaModel(config.target)
    drafting = config.drafting if target.can_roll_back else None
    draft = drafting and _load_draft(config, target)
    vocabulary = Vocabulary(header)
    log.info("target: %s", _describe(config.target, target))

    is_planned = drafting and not drafting.is_fixed
    pool = _measured_pool(target, config, FINE_ROWS if is_planned else COARSE_ROWS)
    if drafting is None:
        reason = f"the target {_RECURRENT}" if config.drafting else "speculation is off"
        log.info("nothing will draft: %s", reason)
        speculator = None
    else:
        draft_pool = _measured_pool(draft, config, COARSE_ROWS) if draft else None
        speculator = Speculator(drafting, pool, draft_pool)
        log.info("%s", _describe_drafting(drafting, pool, draft_pool))

    engine = Engine(
        target=pool,
        speculator=speculator,
        lexicon=Lexicon(
            functools.cache(vocabulary.piece), vocabulary.end_tokens, vocabulary.suppressed_tokens
        ),
        slot_count=config.target.sequences,
        clock=time.perf_counter,
    )
    context_limit = min(target.cells, target.trained_length or target.cells)
    return engine, ModelCard.of(config.model_name, header, context_limit)


def _load_draft(config: WorkerConfig, target: LlamaModel) -> LlamaModel | None:
    if config.draft is None:
        return None
    draft = LlamaModel(replace(config.draft, cells=target.cells))
    if not draft.can_roll_back:
        log.warning("the draft model is not used: it %s", _RECURRENT)
        draft.close()
        return None
    log.info("draft model: %s", _describe(config.draft, draft))
    return draft


def _measured_pool(model: LlamaModel, config: WorkerConfig, row_counts: Sequence[int]) -> KvPool:
    clock = time.perf_counter
    seconds = calibrate(model, row_counts, clock, config.costs_folder, model.setup)
    return KvPool(model, config.target.sequences, CostCurve(seconds, model.max_rows), clock)


def _describe_drafting(drafting: Drafting, target: KvPool, draft: KvPool | None) -> str:
    if drafting.is_fixed:
        drafter = "the draft model" if draft else "lookup"
        return f"{drafter} will propose {drafting.longest} tokens a step"
    times = ", ".join(f"{1000 * target.costs.seconds(rows):.1f}" for rows in (1, 2, 4, 8))
    return (
        f"{'lookup and the draft model' if draft else 'lookup'} will propose up to "
        f"{drafting.longest} tokens a step, when that pays: a pass takes {times} ms for 1, 2, 4 "
        "and 8 rows"
        + (f", and the draft's {1000 * draft.costs.seconds(1):.1f} ms" if draft else "")
    )


def _describe(config: ModelConfig, model: LlamaModel) -> str:
    return (
        f"{config.path} on {', '.join(model.device_names)}, {config.threads} threads, "
        f"{model.cells} KV cells (K {config.key_type}, V {config.value_type}), "
        f"flash attention {config.flash_attention}"
    )
