"""Runs one case, and judges it by the agent's files and by the prompts that reached the model."""

import dataclasses
import json
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.agents.cases import ASIDE, COPY, SOURCE, WORK, Case
from benchmarks.private_redis import private_redis
from paceline.bench.processes import PACELINE, running, serving

_LEAST_CACHED = 0.95
_OPENING_TOKENS = 4  # with which a prompt opens the reply


class Outcome(NamedTuple):
    figures: str
    problems: list[str]


def run(case: Case, modules: Path, home: Path) -> Outcome:
    """Leaves the agent's output and the model's log in `home`."""
    work, plan, log = home / "work", home / "plan.json", home / "requests.jsonl"
    work.mkdir(parents=True)
    (work / "source.txt").write_text(SOURCE)
    steps = list(map(dataclasses.asdict, case.steps))
    model = {"format": case.format, "context": case.context, "aside": dataclasses.asdict(ASIDE)}
    text = json.dumps(model | {"steps": steps})
    plan.write_text(text.replace(WORK, str(work)))
    log.touch()
    worker = [sys.executable, "-m", "tests.support.planned_worker"]
    with (
        private_redis() as redis,
        running([*worker, redis, str(plan), str(log)]),
        serving([*PACELINE, "gateway", "--redis-url", redis, "--sse-keep-alive", "1"]) as gateway,
    ):
        agent = case.agent(modules, home, gateway.url, case.model, case.context)
        outputs = (agent.ask(m, is_follow_up=i > 0) for i, m in enumerate(case.messages))
        (home / "output.txt").write_text("".join(outputs))
        refusals = _refusals(gateway.url)
    requests = [entry for entry in map(json.loads, log.read_text().splitlines()) if entry["cue"]]
    problems = _unfinished(case, home, requests)
    if refusals and not case.overflows:
        problems.append(f"{refusals} requests were refused")
    if problems or case.overflows:
        sizes = [request["tokens"] for request in requests]
        return Outcome(f"{refusals} refused; prompts of {sizes} tokens", problems)
    return _cache_outcome(case, requests)


def _cache_outcome(case: Case, requests: list[dict[str, Any]]) -> Outcome:
    """Judges the cache. At the user's next question, both templates leave out the reasoning of
    the task before it, so all that can stay cached there is the first prompt."""
    within_tasks, problems = [], []
    first = requests[0]["tokens"]
    for old, new in pairwise(requests):
        if new["cue"] == case.messages[-1]:
            at_question = new["cached"] / old["tokens"]
            is_kept = new["cached"] >= first - _OPENING_TOKENS
        else:
            within_tasks.append(min(new["cached"] / old["tokens"], 1))
            is_kept = within_tasks[-1] >= _LEAST_CACHED
        problems += [] if is_kept else [f"too little was cached at {new['cue']!r}"]
    figures = (
        f"first prompt {first:,} tokens; of the earlier prompt, at least {min(within_tasks):.1%} "
        f"cached in {len(within_tasks)} turns, and {at_question:.1%} at the next question"
    )
    return Outcome(figures, problems)


def _unfinished(case: Case, home: Path, requests: list[dict[str, Any]]) -> list[str]:
    reached = {request["cue"] for request in requests}
    problems = [f"no prompt led to {step.cue!r}" for step in case.steps if step.cue not in reached]
    if not (copy := home / "work/copy.txt").exists() or copy.read_text() != COPY:
        problems.append("copy.txt was not written")
    if case.steps[-1].text not in (home / "output.txt").read_text():
        problems.append("the agent did not print the last answer")
    return problems


def _refusals(url: str) -> int:
    families = text_string_to_metric_families(httpx2.get(f"{url}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return int(sum(s.value for s in samples if s.name.endswith("error_responses_total")))
