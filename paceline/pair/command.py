"""`paceline pair`: ranks draft models and heads, and prints the command line for the best."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.errors import SetupError
from paceline.bench.workload import read_workload
from paceline.models.head_search import HeadSearch
from paceline.models.reference import parse_reference
from paceline.pair import candidates
from paceline.pair.ranking import LOOKUP, Ranking, Trial, Workload, winner
from paceline.settings.build_worker_config import worker_config
from paceline.settings.clients import PairSettings
from paceline.settings.flags import given_as_words, resolve
from paceline.settings.shared import CacheSettings, LogSettings
from paceline.settings.worker import DEFAULT_TARGET, WorkerSettings


def run_pair(arguments: Namespace) -> None:
    if arguments.draft_model or arguments.draft_repository:
        raise SetupError("pair takes candidates with no flag: paceline pair -m TARGET DRAFT...")
    settings, own = resolve(WorkerSettings, arguments), resolve(PairSettings, arguments)
    cache, references = resolve(CacheSettings, arguments).cache, arguments.candidates
    prompts = read_workload(own.workload)[: own.requests]
    config = worker_config(replace(settings, draft_model="none", draft_repository=None), cache)
    if config.target.embedding:
        raise SetupError(f"{config.model_name} generates no text, so it has no use for a draft")
    if config.drafting is None:
        raise SetupError("with speculation off, there is nothing to compare")
    where = config.target.path, cache, settings
    search = HeadSearch(parse_reference(settings.reference or DEFAULT_TARGET), *where)
    if references:
        listed = candidates.given(references, search, settings.spec_type)
    else:
        listed = candidates.heads(search, settings.spec_type) + candidates.found(*where)
    ranking = Ranking(config, listed, [settings])
    trials = ranking.measure(Workload(prompts, own.max_tokens, own.temperature))
    best, reason = winner(trials)
    line = _up_command(arguments, "none" if best.name == LOOKUP else best.name)
    if own.json:
        result = {"trials": trials, "winner": best.name, "command": line}
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        Console().print(_table(trials))
        problems = (f"{trial.name}: {trial.problem}\n" for trial in trials if trial.problem)
        print(f"{''.join(problems)}Take {best.name}: {reason}.\n\n  {line}\n")


def _up_command(arguments: Namespace, draft: str) -> str:
    """The command line that serves this draft model with the flags that `pair` was given."""
    groups = (WorkerSettings, CacheSettings, LogSettings)
    words = [word for group in groups for word in given_as_words(group, arguments)]
    words += ["--temp", arguments.temperature] if arguments.temperature else []
    return shlex.join(["paceline", "up", *words, "-md", draft])


def _table(trials: Sequence[Trial]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("drafter", overflow="fold")
    for title in ("speed-up", "agrees", "draft step", "MiB"):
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
