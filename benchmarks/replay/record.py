"""Records a pair's replies to a workload, the draft's guesses at them, and both cost curves."""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from benchmarks.replay.traces import Recording, Trace
from common.card import ModelCard
from common.gguf_header import GgufHeader
from common.messages import Job, Sampling, Tokens
from gateway.prompt.encoder import PromptEncoder
from gateway.request import ChatPrompt
from paceline import flags
from paceline.bench.workload import read_workload
from paceline.settings import CacheSettings, WorkerSettings
from paceline.worker_config import worker_config
from worker.calibration import COARSE_ROWS, FINE_ROWS, measure
from worker.config import ModelConfig, WorkerConfig
from worker.llama.model import LlamaModel
from worker.model import Span
from worker.sampling import Sampler
from worker.startup import load


def replies(config: WorkerConfig, jobs: list[Job]) -> dict[str, list[int]]:
    engine, _ = load(replace(config, drafting=None))
    tokens: dict[str, list[int]] = {job.id: [] for job in jobs}
    waiting = jobs[::-1]
    while waiting or not engine.is_idle:
        while waiting and any(slot.state == "idle" for slot in engine.report()):
            engine.admit(waiting.pop())
        engine.step()
        for request_id, event in engine.take_events():
            if isinstance(event, Tokens):
                tokens[request_id] += event.ids
    return tokens


def trace(draft: LlamaModel, job: Job, reply: list[int]) -> Trace:
    sampler, text, guesses = Sampler(job.sampling, len(job.prompt)), job.prompt + reply, []
    for start in range(0, len(text) - 1, draft.max_outputs):
        tokens = text[:-1][start : start + draft.max_outputs]
        for known, row in enumerate(draft.decode([Span(0, start, tokens, len(tokens))]), start + 1):
            if known >= len(job.prompt):
                guesses.append(sampler.guess(row, text[:known], []))
    draft.memory.truncate(0, 0)
    return Trace(job.prompt, reply, guesses)


def costs(config: ModelConfig, row_counts: tuple[int, ...]) -> dict[int, float]:
    model = LlamaModel(config)
    seconds = measure(model, row_counts, time.perf_counter)
    model.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workload", type=Path)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temp", type=float, default=0.0)
    flags.add_flags(parser, WorkerSettings)
    arguments = parser.parse_args()
    settings = flags.resolve(WorkerSettings, arguments, os.environ)
    config = worker_config(settings, CacheSettings(cache_dir=None).cache)
    if config.draft is None:
        parser.error("a recording needs a draft model: add -md")

    encoder = PromptEncoder(ModelCard.of("", GgufHeader.read(config.target.path), settings.cells))
    jobs = [
        Job(
            id=str(seed),
            prompt=encoder.encode(ChatPrompt(messages)),
            max_tokens=arguments.max_tokens,
            sampling=Sampling(seed=seed, temperature=arguments.temp, top_k=40),
        )
        for seed, messages in enumerate(e["messages"] for e in read_workload(arguments.workload))
    ]
    curves = costs(config.target, FINE_ROWS), costs(config.draft, COARSE_ROWS)
    tokens, draft = replies(config, jobs), LlamaModel(replace(config.draft, max_outputs=64))
    recording = Recording([trace(draft, job, tokens[job.id]) for job in jobs], *curves)
    arguments.output.write_bytes(msgspec.json.encode(recording))


if __name__ == "__main__":
    main()
