"""Starts a worker: loads its models, measures them, says what will draft, and serves."""

import functools
import logging
import signal
import time
from collections.abc import Sequence
from dataclasses import replace

import redis

from common.broker.worker_side import WorkerBroker
from common.card import ModelCard
from common.gguf_header import GgufHeader
from common.vocabulary import Vocabulary
from worker.config import ModelConfig, WorkerConfig
from worker.costs import COARSE_ROWS, FINE_ROWS, measure_costs
from worker.engine import Engine
from worker.kv import KvPool
from worker.link import Link
from worker.llama.model import LlamaModel
from worker.loop import serve
from worker.naming import new_name
from worker.slot import Lexicon
from worker.speculation.draft_model import DraftModel
from worker.speculation.planner import CostPlanner, FixedPlanner, Planner
from worker.speculation.speculator import Speculator

log = logging.getLogger(__name__)


def run_worker(config: WorkerConfig, client: redis.Redis) -> None:
    engine, card = load(config)
    name = new_name()
    link = Link(WorkerBroker(client, name, card), engine.report(), engine.metrics.text)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: link.inbox.close())
    log.info("%s serves %s in %d slots", name, card.name, config.target.sequences)
    serve(engine, link)


def load(config: WorkerConfig) -> tuple[Engine, ModelCard]:
    header = GgufHeader.read(config.target.path)
    target = LlamaModel(config.target)
    draft, no_draft_reason = _load_draft(config, target)
    vocabulary = Vocabulary(header)
    log.info("target: %s", _describe(config.target, target))

    log.info("measuring what a pass costs, which takes a few seconds")
    plans_by_cost = draft is not None and config.speculate == "auto"
    pool = _measured_pool(target, config, FINE_ROWS if plans_by_cost else COARSE_ROWS)
    if draft and config.draft:
        log.info("draft model: %s", _describe(config.draft, draft))
        speculator = _speculator(config, pool, _measured_pool(draft, config, COARSE_ROWS))
    else:
        log.info("nothing will draft: %s", no_draft_reason)
        speculator = None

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


def _load_draft(config: WorkerConfig, target: LlamaModel) -> tuple[LlamaModel | None, str]:
    """The draft model, or why there is none."""
    if config.speculate == "off":
        return None, "speculation is off"
    if config.draft is None:
        return None, "there is no draft model (-md)"
    if not target.can_roll_back:
        return None, "the target is recurrent, and cannot take back a rejected token"
    draft = LlamaModel(replace(config.draft, cells=target.cells))
    if not draft.can_roll_back:
        draft.close()
        return None, "the draft model is recurrent, and cannot take back a rejected token"
    return draft, ""


def _measured_pool(model: LlamaModel, config: WorkerConfig, row_counts: Sequence[int]) -> KvPool:
    costs = measure_costs(model, row_counts, time.perf_counter)
    return KvPool(model, config.target.sequences, costs, time.perf_counter)


def _speculator(config: WorkerConfig, target: KvPool, draft: KvPool) -> Speculator:
    costs = target.costs
    drafter = DraftModel(draft, costs, target.model.vocabulary_size)
    planner: Planner
    if isinstance(config.speculate, int):
        planner, longest = FixedPlanner(), config.speculate
        log.info("the draft model will propose %d tokens a step", longest)
    else:
        planner, longest = CostPlanner(costs, drafter), config.draft_max
        log.info(
            "the draft model will propose up to %d tokens a step, when that pays: its pass takes "
            "%.1f ms, and the target's %s ms for 1, 2, 4 and 8 rows",
            longest,
            1000 * draft.costs.seconds(1),
            ", ".join(f"{1000 * costs.seconds(rows):.1f}" for rows in (1, 2, 4, 8)),
        )
    return Speculator(drafter, planner, longest)


def _describe(config: ModelConfig, model: LlamaModel) -> str:
    return (
        f"{config.path} on {', '.join(model.device_names)}, {config.threads} threads, "
        f"{model.cells} KV cells (K {config.key_type}, V {config.value_type}), "
        f"flash attention {config.flash_attention}"
    )
