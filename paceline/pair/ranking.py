"""Predicts each candidate's speed-up, and caches the result for `-md auto`'s next start.

    pairs/HASH.json   {"format": 1, "trials": [...]}

A file that cannot be read is measured again.
"""

import logging
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from common.errors import SetupError
from paceline.bench.workload import Fields
from paceline.memory_report import planner_for
from paceline.pair.candidates import Candidate
from paceline.pair.recording import Recorder, jobs_for
from paceline.settings.build_worker_config import configure_drafter
from paceline.settings.drafter_choice import Chosen
from paceline.settings.worker import WorkerSettings
from worker.backend.llama.devices import HOST
from worker.backend.llama.model import setup_of
from worker.backend.memory_plan import MemoryPlanner
from worker.config import HeadConfig, ModelConfig, WorkerConfig
from worker.costs import store
from worker.simulation.replay import Replay
from worker.simulation.traces import Recording

FORMAT = 1
LOOKUP = "lookup alone"

_RECORDING_SECONDS, _LONGEST_WAIT_SECONDS = 100, 900
_REPLAYS = 3  # each with its own seed for the timing noise
# A draft model must beat lookup alone by this. Less is within the noise, and not worth its memory.
_MIN_GAIN = 1.05

log = logging.getLogger(__name__)


class Workload(NamedTuple):
    prompts: Sequence[Fields]
    max_tokens: int
    temperature: float


class Trial(msgspec.Struct, frozen=True):
    """One candidate's result. Its fields are those of `pair --json`."""

    name: str
    speedup: float = 0.0  # of decoding for one client, over no speculation
    agreement: float | None = None
    step_seconds: float | None = None
    memory_bytes: int = 0
    problem: str | None = None  # why it cannot be taken


class _Stored(msgspec.Struct):
    format: int
    trials: list[Trial]


class Ranking:
    """Ranks candidates. Those that do not fit in the free memory are rejected without loading."""

    def __init__(
        self,
        config: WorkerConfig,
        candidates: Sequence[Candidate],
        workers: Sequence[WorkerSettings],
    ) -> None:
        self.drafts: dict[str, ModelConfig] = {}
        self.heads: dict[str, HeadConfig] = {}
        self.sizes: dict[str, int] = {}
        self.rejected: list[Trial] = []
        # The ranking is cached by config, so it has a fixed context, whatever memory is free.
        config = replace(config.without_drafter(), fitting=replace(config.fitting, context=False))
        with planner_for(config, workers) as planner:
            placed = [planner.fitted(config)]
            for name, path, problem, kind in candidates:
                if path and not problem:
                    wanted = configure_drafter(config, workers[0], Chosen(path, kind))
                    problem = planner.head_problem(wanted) if kind else None
                    if not problem and (paired := planner.paired(wanted)):
                        self._add(name, paired, planner)
                        placed.append(paired.without_drafter())
                        continue
                problem = problem or "it does not fit in the free memory"
                self.rejected.append(Trial(name, problem=problem))
            # The target is loaded once, so it must leave room for each of the drafters.
            config = max(placed, key=lambda each: planner.bytes_of(each, "target")[HOST])
        loads_mtp = any(each.model.path == config.target.path for each in self.heads.values())
        self._config = replace(config, target=replace(config.target, loads_mtp=loads_mtp))

    def _add(self, name: str, paired: WorkerConfig, planner: MemoryPlanner) -> None:
        if paired.head:
            self.heads[name] = paired.head
        elif paired.draft:
            self.drafts[name] = paired.draft
        self.sizes[name] = sum(
            planner.bytes_of(paired, "head" if paired.head else "draft").values()
        )

    def measure(self, workload: Workload) -> list[Trial]:
        return self._ranked(self._measure(workload))

    def cached(self, folder: Path, workload: Workload | None) -> list[Trial] | None:
        """Returns the ranking cached in the folder. On a miss it measures, if given a workload."""
        models = map(setup_of, (self._config.target, *self.drafts.values()))
        setup = ascii((*models, *self.drafts, self._config.drafting))
        with store.measuring_lock(folder, setup, _LONGEST_WAIT_SECONDS) as path:
            stored = store.read(path, _Stored)
            if not (stored and stored.format == FORMAT):
                if workload is None:
                    return None
                store.write(path, stored := _Stored(FORMAT, self._measure(workload)))
        return self._ranked(stored.trials)

    def _measure(self, workload: Workload) -> list[Trial]:
        jobs, problems = jobs_for(self._config, *workload), {}
        log.info("measuring the target on %d prompts, for up to two minutes", len(jobs))
        with closing(Recorder(self._config, jobs, _RECORDING_SECONDS)) as recorder:
            additions = {n: partial(recorder.add_draft, n, d) for n, d in self.drafts.items()}
            additions |= {n: partial(recorder.add_head, n, head) for n, head in self.heads.items()}
            for name, add in additions.items():
                log.info("measuring %s", name)
                try:
                    add()
                except SetupError as error:
                    problems[name] = Trial(name, problem=str(error))

        def speedup(recording: Recording) -> float:
            noise, recalls = recorder.watch.noise, self._config.caching.is_on
            plain = Replay(recording).run(None, 1, with_draft_model=False).decode
            replays = (Replay(recording, noise, seed=n, recalls=recalls) for n in range(_REPLAYS))
            has_draft = bool(recording.draft_costs)
            runs = (each.run(recorder.drafting, 1, with_draft_model=has_draft) for each in replays)
            return plain / statistics.fmean(run.decode for run in runs)

        trials = [Trial(LOOKUP, speedup(recorder.recording(None)))]
        for name in (name for name in additions if name not in problems):
            recording = recorder.recording(name)
            trials.append(
                Trial(name, speedup(recording), recording.agreement, recording.step_seconds)
            )
        return [*trials, *problems.values()]

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        sized = [msgspec.structs.replace(t, memory_bytes=self.sizes.get(t.name, 0)) for t in trials]
        return sorted(sized + self.rejected, key=lambda trial: -trial.speedup)


def winner(trials: Sequence[Trial]) -> tuple[Trial, str]:
    """Returns the trial to take from a ranked list, and the reason."""
    lookup = next(trial for trial in trials if trial.name == LOOKUP)
    best = next((t for t in trials if t is not lookup and not t.problem), None)
    alone = f"lookup alone should give {lookup.speedup:.2f}x"
    if best and best.speedup >= _MIN_GAIN * lookup.speedup:
        gain = f"it should decode {best.speedup:.2f}x as fast as no speculation"
        return best, f"{gain}, where {alone}"
    if best:
        return lookup, f"{alone}, and the best drafter, {best.name}, {best.speedup:.2f}x"
    return lookup, why_none(trials)


def why_none(trials: Sequence[Trial]) -> str:
    """Explains why there is no draft model to take."""
    if problems := "; ".join(f"{t.name}: {t.problem}" for t in trials if t.problem):
        return f"no draft model can be used ({problems})"
    return "no smaller model with the target's vocabulary is cached or known"
