"""Puts an engine together. Workers, the simulator, benchmarks and tests all build theirs here."""

from worker.config import Drafting
from worker.engine.engine import Engine, EngineParts
from worker.speculation.drafters.base import Drafter
from worker.speculation.drafters.head import head_drafter
from worker.speculation.drafters.model import DraftModel
from worker.speculation.drafters.ngram import FallbackLookup, Lookup, Prediction
from worker.speculation.drafters.recall import Recall
from worker.speculation.drafters.remote import DraftChannel, RemoteDrafters
from worker.speculation.heads.headed_model import HeadedModel
from worker.speculation.speculator import Speculator


def build_engine(parts: EngineParts, channel: DraftChannel | None = None) -> Engine:
    """With a `channel`, remote drafters draft too."""
    drafting = parts.drafting or Drafting(max_length=0)
    drafters = _drafters(parts, drafting, channel) if parts.drafting else []
    return Engine(parts, Speculator(drafters, drafting, parts.target.pool.costs))


def _drafters(
    parts: EngineParts, drafting: Drafting, channel: DraftChannel | None
) -> list[Drafter]:
    """Models draft in this order, and the earlier drafter gets the credit for a shared token."""
    pool = parts.target.pool
    model = DraftModel(parts.draft, pool) if parts.draft else None
    head = None
    if isinstance(pool.model, HeadedModel):
        head = head_drafter(pool.model.follower, parts.target, drafting, parts.metrics)
    matching = drafting.match_drafters(parts.caching, has_model=bool(model or head))
    fallback = FallbackLookup(model) if model else None
    drafters = [
        Prediction(),  # first, since a caller is told how much of its prediction was used
        RemoteDrafters(channel, pool, parts.metrics) if channel else None,
        model,
        head,
        Lookup() if Lookup.name in matching else fallback,
        Recall() if Recall.name in matching else None,
        *parts.more_drafters,
    ]
    return [drafter for drafter in drafters if drafter is not None]
