"""Measures what the worker itself spends on a token, with models that answer at once.

The decode loop, the link and Redis are real. The engine's clock follows a GPU-shaped cost curve,
so the planner drafts as it would on a GPU, while the wall clock times only the host.

python -m benchmarks.host_path
"""

import argparse
import asyncio
import threading
import time
import zlib
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from benchmarks.private_redis import private_redis
from benchmarks.replay.simulate import GPU_DRAFT, GPU_TARGET
from common.broker.connection import connect, connect_async
from common.broker.gateway_side import GatewayBroker, RequestOptions
from common.broker.submission import Bounds, Submission
from common.broker.worker_side import WorkerBroker
from common.host.naming import new_name
from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from common.protocol.messages import Job, Sampling
from worker.backend.protocol import Logits, Span
from worker.config import Caching, Drafting
from worker.costs.curve import CostCurve
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.main import Worker, tune_interpreter
from worker.simulation.no_memory import NoMemory
from worker.simulation.playback import MAX_BATCH_SIZE, SimulatedClock
from worker.slots.slot import WorkerVocabulary

_VOCABULARY, _SLOTS = 152_064, 32
_PROMPT_TOKENS, _REPLY_TOKENS = 128, 256
# Replies draw on this many tokens, so that lookup keeps finding short matches, as it does in prose.
_WORDS = 300
_SAMPLINGS = {
    "greedy": Sampling(),
    "top-k 40": Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
    "top-p alone": Sampling(temperature=0.8, top_p=0.95),
    "no truncation": Sampling(temperature=0.8),
}


class InstantModel:
    """Each row has a long tail, and one likely token that depends on the position alone."""

    vocabulary_size, cells = _VOCABULARY, 2**20
    max_batch_size = max_outputs = MAX_BATCH_SIZE
    memory = NoMemory()

    def __init__(self, costs: dict[int, float], clock: SimulatedClock, *, is_draft: bool) -> None:
        self.costs = costs
        self.own_seconds = 0.0
        self._curve, self._clock, self._is_draft = CostCurve(costs, MAX_BATCH_SIZE), clock, is_draft
        tail = -1.3 * np.log(np.random.default_rng(0).permutation(_VOCABULARY) + 1.0)
        self._logits = np.tile(tail.astype(np.float32), (MAX_BATCH_SIZE, 1))
        self._words = np.argsort(tail)[:_WORDS].tolist()
        self._raised: list[int] = []

    def decode(self, spans: Sequence[Span]) -> Logits:
        start = time.thread_time()
        self._logits[range(len(self._raised)), self._raised] = -20
        self._raised = [
            self._likely(span.sequence, span.position + len(span.tokens) - back)
            for span in spans
            for back in reversed(range(span.outputs))
        ]
        self._logits[range(len(self._raised)), self._raised] = 2.5
        self._clock.now += self._curve.seconds(sum(len(span.tokens) for span in spans))
        self.own_seconds += time.thread_time() - start
        return self._logits[: len(self._raised)]

    def _likely(self, sequence: int, position: int) -> int:
        luck = zlib.crc32(str((sequence, position)).encode() * 3)
        is_wrong = self._is_draft and luck // _WORDS % 4 == 0
        return int(self._words[(luck + is_wrong) % _WORDS])


def milliseconds_a_token(url: str, sampling: Sampling, mode: str) -> tuple[float, float]:
    """In wall time, and in the CPU time of all the worker's threads."""
    clock = SimulatedClock()
    models = [InstantModel(GPU_TARGET, clock, is_draft=False)]
    if mode == "draft model":
        models.append(InstantModel(GPU_DRAFT, clock, is_draft=True))
    target, *draft = (
        PrefixCache(KvPool(m, CostCurve(m.costs, MAX_BATCH_SIZE), clock)) for m in models
    )
    parts = EngineParts(
        target=target,
        draft=draft[0] if draft else None,
        drafting=None if mode == "off" else Drafting(max_length=16),
        vocabulary=WorkerVocabulary(lambda _: b" word", frozenset()),
        slot_count=_SLOTS,
        caching=Caching(is_on=True),
    )
    name = new_name()
    card = ModelCard.of(name, GgufHeader({}), InstantModel.cells)
    worker = Worker(parts, WorkerBroker(connect(url), name, card))
    loop = threading.Thread(target=worker.serve)
    jobs = [
        Job(
            id=f"{name}-{number}",
            prompt=[number, *range(1, _PROMPT_TOKENS)],
            max_tokens=_REPLY_TOKENS,
            sampling=replace(sampling, seed=number),
        )
        for number in range(2 * _SLOTS)
    ]
    tune_interpreter()
    try:
        wall, cpu = asyncio.run(_time_jobs(url, card, jobs, loop))
    finally:
        worker.link.inbox.close()
        loop.join()
    models_own, tokens = sum(model.own_seconds for model in models), len(jobs) * _REPLY_TOKENS
    return 1000 * (wall - models_own) / tokens, 1000 * (cpu - models_own) / tokens


async def _time_jobs(
    url: str, card: ModelCard, jobs: list[Job], loop: threading.Thread
) -> tuple[float, float]:
    broker = GatewayBroker(connect_async(url))
    for job in jobs:
        await broker.reserve(
            job.id, broker.new_reader(), card.name, RequestOptions(reader_grace=300)
        )
        await broker.enqueue(Submission.of([job], card), Bounds(len(jobs)))
    wall, cpu = time.perf_counter(), time.process_time()
    loop.start()
    for job in reversed(jobs):
        while (record := await broker.status(job.id)) and record.state != "finished":
            await asyncio.sleep(0.02)
        if not record or record.completion_tokens != job.max_tokens:
            raise SystemExit(f"a request did not run to its end: {record}")
    times = time.perf_counter() - wall, time.process_time() - cpu
    await broker.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the worker's own time for a token.")
    modes = ["off", "lookup", "draft model"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--samplings", nargs="+", choices=_SAMPLINGS, default=_SAMPLINGS)
    arguments = parser.parse_args()
    print(f"ms an emitted token, wall (CPU), with {_VOCABULARY:,} logits and {_SLOTS} slots")
    with private_redis() as url:
        for name in arguments.samplings:
            times = {m: milliseconds_a_token(url, _SAMPLINGS[name], m) for m in arguments.modes}
            cells = (f"{mode} {wall:.3f} ({cpu:.3f})" for mode, (wall, cpu) in times.items())
            print(f"{name:14}", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
