"""`-md auto`: picks the draft model at start-up, from a cached or a new ranking."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from common.errors import SetupError
from paceline.bench.workload import read_workload
from paceline.pair import candidates
from paceline.pair.ranking import LOOKUP, Ranking, Workload, why_none, winner
from paceline.settings.build_worker_config import draft_config
from paceline.settings.worker import WorkerSettings
from worker.config import WorkerConfig

_REPLY_TOKENS = 128

log = logging.getLogger(__name__)


def with_best_draft(
    config: WorkerConfig,
    workers: Sequence[WorkerSettings],
    cache: Path,
    *,
    unmeasured: Literal["smallest", "largest"] | None = None,
) -> WorkerConfig:
    """Under `-md auto`, adds the best draft model that fits in all these workers, if any helps.
    A config that has a head keeps that, since it was trained for the target. With `unmeasured`,
    nothing is measured, and that is the one to take if no ranking is stored."""
    if workers[0].draft_reference != "auto" or config.drafting is None:
        return config
    if config.head:
        log.info("-md auto takes the trained head in %s", config.head.model.path)
        return config
    ranking = Ranking(config, candidates.found(config.target.path, cache, workers[0]), workers)
    workload = None if unmeasured else Workload(read_workload(None), _REPLY_TOKENS, 0.0)
    try:
        if not ranking.drafts:
            name, reason = LOOKUP, why_none(ranking.rejected)
        elif trials := ranking.cached(cache / "pairs", workload):
            best, reason = winner(trials)
            name = best.name
        else:
            pick = min if unmeasured == "smallest" else max
            name = pick(ranking.sizes, key=ranking.sizes.__getitem__)
            reason = f"nothing has been measured yet, and it is the {unmeasured} that might win"
    except SetupError as error:
        name, reason = LOOKUP, str(error)
    log.info("-md auto takes %s: %s", name, reason)
    if name not in ranking.drafts:
        return config
    # The ranking placed it for a measurement. The plan will place it for serving.
    return replace(config, draft=draft_config(workers[0], config.target, ranking.drafts[name].path))
