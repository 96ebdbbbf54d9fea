"""Describes the engine's work to others: as events, as the states of its slots, and in metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from common.protocol.messages import Logprob, SlotReport, SlotState, TokenOrigin, Tokens
from worker.costs.curve import CostCurve
from worker.kv.pool import KvPool
from worker.kv.sequence import Feed
from worker.metrics import WorkerMetrics
from worker.slots.slot import Slot, State


def tokens_event(
    slot: Slot,
    ids: list[int],
    texts: list[str],
    drafters: Sequence[str] = (),
    logprobs: list[Logprob] | None = None,
) -> Tokens:
    """`drafters` proposed the first tokens. One more may follow, which is the target's own."""
    origins = []
    if slot.job.token_origins:
        origins = list(map(TokenOrigin.of, [*drafters, "target"], texts))
    return Tokens(ids, "".join(texts), origins, logprobs=logprobs)


def slot_reports(
    slots: Iterable[Slot], slot_count: int, pool: KvPool, draft_cells: Callable[[Slot], int]
) -> list[SlotReport]:
    """Returns a report for each index, whether or not a request has it."""
    idle = SlotReport(
        n_ctx=pool.model.cells,
        pool_used_cells=pool.model.cells - pool.free_cells,
        pool_cached_cells=pool.free_cells - pool.empty_cells,
    )
    reports = [idle] * slot_count
    for slot in slots:
        state: SlotState = "decode" if slot.is_decoding or slot.is_replaying else "prompt"
        reports[slot.index] = replace(
            idle,
            state="paused" if slot.state is State.NEEDS_CELLS else state,
            kv_cells=slot.n_past,
            draft_kv_cells=draft_cells(slot),
        )
    return reports


def count_step(
    metrics: WorkerMetrics,
    costs: CostCurve,
    replying: Sequence[Slot],
    feeds: Mapping[Slot, Feed],
    gained: int,
    model_seconds: float,
    seconds: float,
) -> None:
    """`replying` are the slots that a step with no speculation would have decoded."""
    prefilled = sum([len(feeds[slot].tokens) for slot in feeds.keys() - replying])
    if not prefilled:
        plain = costs.plain_step_seconds([len(slot.kv_tokens) for slot in replying])
        metrics.count_decoding(model_seconds, plain * gained / len(replying))
    metrics.generated.inc(gained)
    metrics.count_step(seconds, sum(len(feed.tokens) for feed in feeds.values()), prefilled)
