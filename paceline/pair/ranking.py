"""Measures what each candidate would gain, and keeps the result for `-md auto`'s next start.

    pairs/HASH.json   {"format": 1, "trials": [...]}

Like the costs, these files are only a shortcut: one that cannot be read is measured again.
"""

import logging
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from common.errors import SetupError
from paceline.bench.workload import Fields
from paceline.memory_report import planner_for
from paceline.pair.candidates import Candidate
from paceline.pair.recording import Recorder, jobs_for
from paceline.settings import WorkerSettings
from paceline.settings.build_worker_config import draft_config
from worker.backend.llama.model import setup_of
from worker.config import ModelConfig, WorkerConfig
from worker.costs import store
from worker.simulation.replay import Replay
from worker.simulation.traces import Recording

FORMAT = 1
LOOKUP = "lookup alone"

_RECORDING_SECONDS, _LONGEST_WAIT_SECONDS = 100, 900
_REPLAYS = 3  # each with other noise
# Over lookup alone. A smaller gain is within the noise, and not worth a model's memory.
_LEAST_GAIN = 1.05

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    prompts: Sequence[Fields]
    max_tokens: int
    temperature: float


class Trial(msgspec.Struct, frozen=True):
    name: str
    speedup: float = 0.0  # of decoding for one client, over no speculation
    agreement: float | None = None
    step_seconds: float | None = None
    memory_bytes: int = 0
    problem: str | None = None  # why it cannot be taken


class _Kept(msgspec.Struct):
    format: int
    trials: list[Trial]


class Ranking:
    """Only the candidates that fit in the free memory are ever loaded."""

    def __init__(
        self,
        config: WorkerConfig,
        candidates: Sequence[Candidate],
        workers: Sequence[WorkerSettings],
    ) -> None:
        self.drafts: dict[str, ModelConfig] = {}
        self.sizes: dict[str, int] = {}
        self.refused: list[Trial] = []
        with planner_for(workers) as planner:
            self._config = config = planner.fitted(replace(config, draft=None))
            for name, path, problem in candidates:
                if path and not problem:
                    paired = replace(
                        config, draft=(draft := draft_config(workers[0], config.target, path))
                    )
                    if planner.fits(paired):
                        self.drafts[name], self.sizes[name] = draft, planner.draft_bytes(paired)
                        continue
                self.refused.append(
                    Trial(name, problem=problem or "it does not fit in the free memory")
                )

    def measure(self, sample: Sample) -> list[Trial]:
        return self._ranked(self._measure(sample))

    def recall(self, folder: Path, sample: Sample | None) -> list[Trial] | None:
        """With a sample, what is not kept in the folder is measured."""
        models = map(setup_of, (self._config.target, *self.drafts.values()))
        setup = ascii((*models, *self.drafts, self._config.drafting))
        with store.turn_to_measure(folder, setup, _LONGEST_WAIT_SECONDS) as path:
            kept = store.read(path, _Kept)
            if not (kept and kept.format == FORMAT):
                if sample is None:
                    return None
                store.write(path, kept := _Kept(FORMAT, self._measure(sample)))
        return self._ranked(kept.trials)

    def _measure(self, sample: Sample) -> list[Trial]:
        jobs, problems = jobs_for(self._config, *sample), {}
        log.info("measuring the target on %d prompts, for up to two minutes", len(jobs))
        with closing(Recorder(self._config, jobs, _RECORDING_SECONDS)) as recorder:
            for name, draft in self.drafts.items():
                log.info("measuring %s", name)
                try:
                    recorder.add_draft(name, draft)
                except SetupError as error:
                    problems[name] = Trial(name, problem=str(error))
        plain = Replay(recorder.recording(None)).run(None, 1, with_draft_model=False).decode

        def speedup(recording: Recording) -> float:
            replays = (Replay(recording, recorder.noise, seed=seed) for seed in range(_REPLAYS))
            has_draft = bool(recording.draft_costs)
            runs = (
                each.run(self._config.drafting, 1, with_draft_model=has_draft) for each in replays
            )
            return plain / statistics.fmean(run.decode for run in runs)

        trials = [Trial(LOOKUP, speedup(recorder.recording(None)))]
        for name in (name for name in self.drafts if name not in problems):
            recording = recorder.recording(name)
            trials.append(
                Trial(name, speedup(recording), recording.agreement, recording.draft_costs[1])
            )
        return [*trials, *problems.values()]

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        sized = [msgspec.structs.replace(t, memory_bytes=self.sizes.get(t.name, 0)) for t in trials]
        return sorted(sized + self.refused, key=lambda trial: -trial.speedup)


def winner(trials: Sequence[Trial]) -> tuple[Trial, str]:
    """Of ranked trials, the one to take, and why."""
    lookup = next(trial for trial in trials if trial.name == LOOKUP)
    best = next((t for t in trials if t is not lookup and not t.problem), None)
    alone = f"lookup alone should give {lookup.speedup:.2f}x"
    if best and best.speedup >= _LEAST_GAIN * lookup.speedup:
        return (
            best,
            f"it should decode {best.speedup:.2f}x as fast as no speculation, where {alone}",
        )
    if best:
        return lookup, f"{alone}, and the best draft model, {best.name}, {best.speedup:.2f}x"
    return lookup, why_none(trials)


def why_none(trials: Sequence[Trial]) -> str:
    if problems := "; ".join(f"{t.name}: {t.problem}" for t in trials if t.problem):
        return f"no draft model can be used ({problems})"
    return "no smaller model with the target's vocabulary is cached or known"
