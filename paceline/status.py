"""`paceline status`: the fleet as a table, made from its metrics."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NoReturn

import httpx2
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from redis import RedisError
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from common.broker.connection import connect, connect_async
from common.broker.gateway_side import GatewayBroker
from common.broker.refusals import REFUSALS, Refusal, explain, refusal_of
from common.errors import SetupError
from common.host.naming import is_on_this_host
from common.protocol.metrics import PREFIX
from gateway.monitoring.fleet_metrics import FleetCollector
from paceline.settings.clients import StatusSettings
from paceline.settings.values import base_url

_WATCH_SECONDS = 2.0
_TIMEOUT_SECONDS = 10.0
_HASH_DIGITS = 8


class Snapshot:
    """The fleet's metrics at one moment."""

    def __init__(self, families: Iterable[Metric], refusal: Refusal | None = None) -> None:
        self.refusal = refusal
        self._samples = defaultdict(list)
        for family in families:
            for sample in family.samples:
                self._samples[sample.name.removeprefix(PREFIX)].append(sample)
        self.taken_at = time.monotonic()
        self.models = [model for (model,) in self._labels("workers", "model")]
        self.workers = self._labels("num_requests_running", "model", "worker")
        self.drafters = self._labels("drafter_requests", "name", "draft_model")
        # The reason says why the model does not use the drafter, and is empty if it does.
        self.pairings = self._labels("drafter_serves", "name", "model", "reason")
        self.weights = self._labels("worker_weights", "model", "hash", "files", "worker")
        self.faults = self._labels("worker_fault", "model", "cause", "worker")
        self.listed = self._labels("model_state", "up", "model", "abilities", "state", "error")
        self.budgets = self._labels("models_memory_bytes", "up", "device")

    def _labels(self, name: str, *keys: str) -> list[tuple[str, ...]]:
        return sorted(tuple(sample.labels[key] for key in keys) for sample in self._samples[name])

    def total(self, name: str, /, **labels: str) -> float:
        return sum(s.value for s in self._samples[name] if labels.items() <= s.labels.items())


def from_gateway(url: str, key: str | None) -> Snapshot:
    url, headers = base_url(url), {"Authorization": f"Bearer {key}"} if key else {}
    get = partial(httpx2.get, headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False)
    try:
        response, own = get(f"{url}/metrics/fleet"), get(f"{url}/metrics")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise SetupError(f"cannot reach a gateway at {url}: {error}") from None
    if response.status_code == 503 and "redis_unavailable" in response.text:
        cause = next((each.message for each in REFUSALS if each.message in response.text), None)
        problem = f"cannot use Redis: {cause}" if cause else "cannot reach Redis"
        raise SetupError(f"the gateway at {url} {problem}")
    if response.status_code == 401:
        raise SetupError(f"the gateway at {url} wants another key: give --api-key or --metrics-key")
    if response.status_code == 403 and "foreign_site" in response.text:
        raise SetupError(f"the gateway at {url} does not serve that name: see its --allowed-hosts")
    if f"# TYPE {PREFIX}workers" not in response.text:
        raise SetupError(f"{url} is no Paceline gateway: it answered {response.status_code}")
    gateway = Snapshot(text_string_to_metric_families(own.text if own.is_success else ""))
    refusal = next((r for r in REFUSALS if gateway.total("redis_refusal", cause=r.cause)), None)
    return Snapshot(text_string_to_metric_families(response.text), refusal)


def from_redis(url: str) -> Snapshot:
    async def read() -> Snapshot:
        broker, refusal = GatewayBroker(connect_async(url)), None
        try:
            fleet = await broker.fleet(with_metrics=True)
            try:
                await broker.check()
            except RedisError as error:
                refusal = refusal_of(error)
            return Snapshot(FleetCollector(fleet).collect(), refusal)
        finally:
            await broker.close()

    connect(url).close()
    try:
        return asyncio.run(read())
    except RedisError as error:
        raise SetupError(explain(error)) from None


def show(fetch: Callable[[], Snapshot], settings: StatusSettings) -> None:
    snapshot = fetch()
    Console().print(_report(snapshot, None))
    names = [name for _, name in snapshot.workers] + [name for name, _ in snapshot.budgets]
    if settings.require_local and not any(map(is_on_this_host, names)):
        raise SetupError("no worker of this host is serving")
    is_drafting = any(is_on_this_host(name) for name, _ in snapshot.drafters)
    if settings.require_local_drafter and not is_drafting:
        raise SetupError("no drafter of this host is running")


def watch(fetch: Callable[[], Snapshot]) -> NoReturn:
    """Keeps printing the report, in place on a terminal. An outage is shown, and not fatal."""
    console, before = Console(), None
    with Live(console=console, auto_refresh=False) as live:
        console.show_cursor()  # Ctrl-C exits at once, which would leave it hidden
        while True:
            try:
                now = fetch()
                report, before = _report(now, before), now
            except SetupError as error:
                report = Text(str(error))
            if console.is_terminal:
                live.update(report, refresh=True)
            else:
                console.print(report)
            time.sleep(_WATCH_SECONDS)


def _report(now: Snapshot, before: Snapshot | None) -> RenderableType:
    parts = list(_on_demand(now))
    listed = {model for _, model, *_ in now.listed}
    for model in now.models:
        rows = [_worker_row(now, before, *each) for each in now.workers if each[0] == model]
        if model in listed and not rows:
            continue
        parts.append(_heading(now, model))
        parts += [_table(rows)] if rows else []
        parts += [*_weights(now, model), *_faults(now, model)]
    parts = parts or [Text("No worker is serving a model.")]
    if now.drafters:
        parts.append(_table([_drafter_row(now, *drafter) for drafter in now.drafters]))
    for name, model, reason in now.pairings:
        parts += [Text(f"{name} is unused by {model}: {reason}")] if reason else []
    if now.refusal:
        parts.append(_warning(now.refusal.message))
    return Group(*parts)


def _on_demand(now: Snapshot) -> Iterator[RenderableType]:
    for up, device in now.budgets:
        taken, most = (
            now.total(name, up=up, device=device) / 2**20
            for name in ("model_memory_bytes", "models_memory_bytes")
        )
        yield Text(f"{up} loads models on demand: {taken:,.0f} of {most:,.0f} MiB on {device}")
    rows = [
        {
            "model": model,
            "for": abilities.replace(" ", ", "),
            "state": state,
            "MiB": f"{now.total('model_memory_bytes', up=up, model=model) / 2**20:,.0f}",
            "loads": f"{now.total('model_loads_total', up=up, model=model):.0f}",
            "waiting": f"{now.total('num_requests_waiting', model=model):.0f}",
        }
        for up, model, abilities, state, _ in now.listed
    ]
    yield from [_table(rows)] if rows else []
    yield from (_warning(f"{m} could not be loaded: {why}") for _, m, *_, why in now.listed if why)


def _warning(text: str) -> Text:
    return Text.assemble(("Warning: ", "bold red"), text)


def _weights(now: Snapshot, model: str) -> Iterator[Text]:
    workers = defaultdict(list)
    for served, digest, files, worker in now.weights:
        if served == model:
            workers[f"{files} ({digest[:_HASH_DIGITS]})"].append(worker)
    for weights, names in workers.items():
        yield Text(f"  weights {weights}: {', '.join(names)}")
    if now.total("distinct_weights", model=model) > 1:
        yield _warning(f"the workers of {model} run different weights, so their replies differ.")


def _faults(now: Snapshot, model: str) -> Iterator[Text]:
    """Yields one line for each cause, since a worker that keeps restarting has many names."""
    workers = defaultdict(list)
    for served, cause, worker in now.faults:
        if served == model and cause:
            workers[cause].append(worker)
    for cause, (first, *others) in workers.items():
        who = f"{first} and {len(others)} more are" if others else f"{first} is"
        yield _warning(f"{who} sick: {cause}")


def _table(rows: list[dict[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(rows[0]):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return table


def _drafter_row(now: Snapshot, drafter: str, draft_model: str) -> dict[str, str]:
    def total(name: str) -> float:
        return now.total(f"drafter_{name}", name=drafter)

    served = [model for name, model, reason in now.pairings if name == drafter and not reason]
    return {
        "drafter": drafter,
        "model": draft_model,
        "drafts for": ", ".join(served) or "-",
        "busy": f"{total('requests'):.0f}/{total('slots'):.0f}",
        "draft step": f"{1000 * total('step_seconds'):.1f} ms",
        "to Redis": f"{1000 * total('redis_seconds'):.1f} ms",
    }


def _heading(now: Snapshot, model: str) -> Text:
    workers, waiting, age = (
        now.total(name, model=model)
        for name in ("workers", "num_requests_waiting", "queue_oldest_age_seconds")
    )
    queue = f"{waiting:.0f} waiting" + (f", the oldest for {age:.1f} s" if waiting else "")
    return Text.assemble((model, "bold"), f": {workers:.0f} worker{'s' * (workers != 1)}, {queue}")


def _worker_row(now: Snapshot, before: Snapshot | None, model: str, worker: str) -> dict[str, str]:
    def total(name: str, **labels: str) -> float:
        return now.total(name, worker=worker, **labels)

    def ratio(numerator: str, denominator: str, form: str) -> str:
        return form.format(total(numerator) / total(denominator)) if total(denominator) else "-"

    row = {"worker": worker, "busy": f"{total('num_requests_running'):.0f}/{total('slots'):.0f}"}
    if now.total("embedded_inputs_total", model=model):
        tokens = "prompt_tokens_total"
        row |= {"inputs": f"{total('embedded_inputs_total'):.0f}", "tokens": f"{total(tokens):.0f}"}
    else:
        tokens, drafted = "generation_tokens_total", "spec_decode_num_draft_tokens_total"
        row |= {
            "KV cells": f"{total('kv_cells', state='used'):.0f}/{total('kv_cells'):.0f}",
            "tokens": f"{total(tokens):.0f}",
            "accepted": ratio("spec_decode_num_accepted_tokens_total", drafted, "{:.0%}"),
            "speed-up": ratio("plain_decode_seconds_total", "decode_seconds_total", "{:.2f}x"),
        }
    if now.total("image_tiles_encoded_total", model=model):
        row["image tiles"] = f"{total('image_tiles_encoded_total'):.0f}"
    if before:
        gained = total(tokens) - before.total(tokens, worker=worker)
        row["tokens/s"] = f"{gained / (now.taken_at - before.taken_at):.1f}"
    return row
