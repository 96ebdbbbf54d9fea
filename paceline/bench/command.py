"""`paceline bench`: runs the benchmark and prints it. The servers take turns in rotating order,
so that a drift in the machine's speed falls on all of them alike."""

import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from common.errors import SetupError
from paceline.bench.client import Refused, Sample, Server
from paceline.bench.figures import Figures, Ratio, Round, summarize
from paceline.bench.workload import Fields, read_lines
from paceline.settings.clients import BenchSettings


def run_bench(urls: list[str], settings: BenchSettings) -> None:
    prompts = list(read_lines(settings.workload).items())
    prompts = list(islice(cycle(prompts), settings.requests or len(prompts)))
    bodies = [
        (place, _body(fields, seed, settings)) for seed, (place, fields) in enumerate(prompts)
    ]
    if settings.warm:
        for (_, body), salt in zip(bodies, _salts([fields for _, fields in prompts]), strict=True):
            body |= {"cache_prompt": True, "cache_salt": salt}
    key = settings.api_keys[0] if settings.api_keys else None
    servers = [Server(url, settings.model_name, key) for url in urls]
    for number, server in enumerate(servers):
        if any(server.name == other.name for other in servers[:number]):
            server.name += f" #{number + 1}"
    for server in servers:  # a warm-up request, which is not counted
        greeting = {"messages": [{"role": "user", "content": "Hi"}]}
        server.time_reply(_body(greeting, 0, settings) | {"max_tokens": 4})

    # With several clients, a round has two prompts for each, so that some join a running batch.
    size = 1 if settings.clients == 1 else 2 * settings.clients
    groups = [bodies[start : start + size] for start in range(0, len(bodies), size)]
    rounds: dict[Server, list[Round]] = {server: [] for server in servers}
    with ThreadPoolExecutor(settings.clients) as clients:
        for number, group in enumerate(tqdm(groups, unit="round", leave=False, disable=None)):
            first = number % len(servers)
            for server in servers[first:] + servers[:first]:
                rounds[server].append(Round(list(clients.map(partial(_time, server), group))))

    figures = summarize({server.name: rounds[server] for server in servers})
    if settings.json:
        print(msgspec.json.format(msgspec.json.encode(figures)).decode())
    else:
        Console().print(_table(figures))


def _time(server: Server, line: tuple[str, dict[str, Any]]) -> Sample:
    place, body = line
    try:
        return server.time_reply(body)
    except Refused as error:
        raise SetupError(f"{place} was refused: {error}") from None


def _body(fields: Fields, seed: int, settings: BenchSettings) -> dict[str, Any]:
    """Builds a request. Sampling is explicit, since servers' defaults differ, and the prompt
    cache is off, since the prompts and replies of earlier runs would flatter a server."""
    body = fields | {"max_tokens": settings.max_tokens, "seed": seed}
    body |= {"temperature": settings.temperature, "cache_prompt": False}
    return body | ({"top_k": 40, "top_p": 1.0, "min_p": 0.0} if settings.temperature else {})


def _salts(prompts: list[Fields]) -> Iterator[str]:
    """Yields a `cache_salt` for each prompt, so that none meets its own earlier reply: a salt is
    new in each run, and for each repeat of a prompt."""
    run, repeats = uuid.uuid4().hex, Counter[str]()
    for messages in (repr(fields["messages"]) for fields in prompts):
        repeats[messages] += 1
        yield f"{run}-{repeats[messages]}"


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    spread = "" if ratio.low is None else f"\n{ratio.low:.2f} to {ratio.high:.2f}"
    return f"{ratio.value:.2f}x{spread}"


def _milliseconds(*seconds: float) -> str:
    return " / ".join(f"{1000 * value:.0f}" for value in seconds)


def _table(figures: list[Figures]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)

    def add_ratios(columns: list[dict[str, Ratio | None]]) -> None:
        for other in figures[:-1]:
            label = Text(f"  speed over {other.server}\n  90% interval")
            table.add_row(label, *(_ratio(ratios.get(other.server)) for ratios in columns))

    for column in figures:
        table.add_column(Text(column.server), justify="right", overflow="fold")
    table.add_row("decode tokens/s", *(f"{f.decode_tps:.2f}" for f in figures))
    add_ratios([f.decode_ratios for f in figures])
    table.add_row("total tokens/s", *(f"{f.total_tps:.2f}" for f in figures))
    add_ratios([f.total_ratios for f in figures])
    first_tokens = (_milliseconds(f.median_ttft_s, f.p95_ttft_s) for f in figures)
    table.add_row("first token ms: median / p95", *first_tokens)
    add_ratios([f.ttft_ratios for f in figures])
    table.add_row("requests / tokens", *(f"{f.requests} / {f.tokens}" for f in figures))
    gaps = (_milliseconds(f.median_gap_s, f.p99_gap_s, f.longest_gap_s) for f in figures)
    table.add_row("gap ms: median / p99 / longest", *gaps)
    accepted = ("-" if f.acceptance is None else f"{f.acceptance:.0%}" for f in figures)
    table.add_row("drafts accepted", *accepted)
    return table
