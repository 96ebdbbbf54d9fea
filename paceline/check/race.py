"""Serves the random models with Paceline and with llama-server, and times both over HTTP. Only one
server runs at a time, since a GPU may have no room for two."""

import asyncio
import logging
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from common.errors import SetupError
from paceline.bench import stop
from paceline.bench.client import Server
from paceline.bench.figures import Round, summarize
from paceline.bench.processes import PACELINE, ServerFailed, serving
from paceline.check.results import SLOT_COUNTS, Finding, Race, Speed

PROMPT_WORDS = 8
_WARM_UP_TOKENS = 4
_STOP_TRIALS = 10

log = logging.getLogger(__name__)


class Workload(NamedTuple):
    """Prompts that list a few words of the vocabulary, which the target then goes on with."""

    words: Sequence[str]
    max_tokens: int
    seconds: float  # for which rounds are repeated

    def request(self, start: int, tokens: int) -> dict[str, Any]:
        prompt = " ".join(self.words[start : start + PROMPT_WORDS])
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        return body | {"temperature": 0, "cache_prompt": False}

    def reply(self, start: int) -> list[str]:
        return list(self.words[start + PROMPT_WORDS :][: self.max_tokens])

    def starts(self) -> Iterator[int]:
        """Yields the same places for every server."""
        places = random.Random(0)
        while True:
            yield places.randrange(len(self.words) - PROMPT_WORDS - self.max_tokens)


def race(flags: Sequence[str], draft: Path, llama_server: Path | None, workload: Workload) -> Race:
    """`flags` are for both servers. One that fails is a finding, so that all else is kept."""
    # Each server's command, and what it needs with and without the draft model.
    servers = {"Paceline": ([*PACELINE, "up"], ["--speculate", "off"], list[str]())}
    if llama_server:
        servers["llama-server"] = [str(llama_server), "-kvu"], [], ["--spec-type", "draft-simple"]
    result = Race([], [], [])
    for drafts in (False, True):
        for name, (command, plain, drafting) in servers.items():
            label = f"{name} with {'the' if drafts else 'no'} draft model"
            log.info("timing %s", label)
            mode = ["-md", str(draft), *drafting] if drafts else plain
            try:
                with serving([*command, *flags, *mode]) as server:
                    client = Server(f"{name}={server.url}", None, uses_proxies=False)
                    speeds, wrong = _time_server(client, workload, drafts)
                    result.speeds.extend(speeds)
                    if name == "Paceline":
                        detail = f"{wrong or 'none'} of the replies of {label} had a wrong word"
                        result.findings.append(Finding("text", not wrong, detail))
                    if name == "Paceline" and drafts:
                        result.stop_seconds.extend(asyncio.run(_time_stops(server.url)))
            except (ServerFailed, SetupError, httpx2.HTTPError) as error:
                result.findings.append(Finding(label, False, str(error) or repr(error)))
    return result


def _time_server(server: Server, workload: Workload, drafts: bool) -> tuple[list[Speed], int]:
    """Returns a speed for each number of busy slots, and how many replies were wrong."""
    speeds, wrong, starts = [], 0, workload.starts()

    def run(places: list[int], tokens: int) -> Round:
        with ThreadPoolExecutor(len(places)) as clients:
            bodies = [workload.request(start, tokens) for start in places]
            return Round(list(clients.map(server.time_reply, bodies)))

    run([next(starts)], _WARM_UP_TOKENS)
    for slots in SLOT_COUNTS:
        rounds, deadline = list[Round](), time.perf_counter() + workload.seconds
        while not rounds or time.perf_counter() < deadline:
            places = [next(starts) for _ in range(slots)]
            rounds.append(run(places, workload.max_tokens))
            for start, sample in zip(places, rounds[-1].samples, strict=True):
                wrong += sample.text.split() != workload.reply(start)
        [figures] = summarize({server.name: rounds})
        speeds.append(Speed(server.name, drafts, slots, figures.total_tps, figures.acceptance))
    return speeds, wrong


async def _time_stops(url: str) -> list[float]:
    async with httpx2.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        return [(await stop.trial(http, "decoding"))[0] for _ in range(_STOP_TRIALS)]
