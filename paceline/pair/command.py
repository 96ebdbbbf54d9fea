"""`paceline pair`: prints the ranking of draft models, and the command line for the best."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.errors import SetupError
from paceline.bench.workload import read_workload
from paceline.pair import candidates
from paceline.pair.ranking import LOOKUP, Ranking, Sample, Trial, winner
from paceline.settings import PairSettings, WorkerSettings
from paceline.settings.build_worker_config import worker_config


def run_pair(
    references: list[str],
    settings: WorkerSettings,
    own: PairSettings,
    cache: Path,
    words: list[str],
) -> None:
    """`words` are the flags to repeat in the winner's command line."""
    sample = Sample(read_workload(own.workload)[: own.requests], own.max_tokens, own.temperature)
    config = worker_config(replace(settings, draft_model="none", draft_repository=None), cache)
    if config.drafting is None:
        raise SetupError("with speculation off, there is nothing to compare")
    where = config.target.path, cache, settings.fetching
    listed = candidates.given(references, *where) if references else candidates.found(*where)
    trials = Ranking(config, listed, [settings]).measure(sample)
    best, reason = winner(trials)
    line = shlex.join(
        ["paceline", "up", *words, "-md", "none" if best.name == LOOKUP else best.name]
    )
    if own.json:
        result = {"trials": trials, "winner": best.name, "command": line}
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        Console().print(_table(trials))
        problems = (f"{trial.name}: {trial.problem}\n" for trial in trials if trial.problem)
        print(f"{''.join(problems)}Take {best.name}: {reason}.\n\n  {line}\n")


def _table(trials: Sequence[Trial]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("drafter", overflow="fold")
    for title in ("speed-up", "agrees", "a guess", "MiB"):
        table.add_column(title, justify="right")
    for trial in (each for each in trials if each.speedup):
        table.add_row(
            Text(trial.name),
            f"{trial.speedup:.2f}x",
            "-" if trial.agreement is None else f"{trial.agreement:.0%}",
            "-" if trial.step_seconds is None else f"{1000 * trial.step_seconds:.1f} ms",
            f"{trial.memory_bytes / 2**20:,.0f}",
        )
    return table
