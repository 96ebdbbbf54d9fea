"""Loads the random models as a worker does, checks what the devices do with them, and times passes
and steps. It runs in a process of its own, which gives the devices back when it ends."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.protocol.messages import Job, Tokens
from paceline.check.findings import check_logits, check_memory, check_placement, probe
from paceline.check.random_models import FIRST_WORD
from paceline.check.results import SLOT_COUNTS, Inspection, StepTime
from paceline.memory_report import make_plan
from paceline.settings.build_worker_config import worker_config
from paceline.settings.flags import from_variables
from paceline.settings.worker import WorkerSettings
from worker.backend.llama import devices, footprint, rpc
from worker.backend.llama.footprint import Bytes
from worker.backend.llama.model import LlamaModel
from worker.backend.llama.unused_gpus import describe_unused_gpus
from worker.backend.protocol import Logits, Model
from worker.config import ModelConfig
from worker.costs.calibration import measure
from worker.engine.assembly import build_engine
from worker.engine.engine import Engine, EngineParts
from worker.kv.pool import KvPool
from worker.main import tune_interpreter
from worker.startup import load

_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512)
_PROMPT_TOKENS = 4


def inspect(variables: Mapping[str, str], cache: Path, max_tokens: int) -> Inspection:
    """`variables` has a worker's settings."""
    settings = from_variables(WorkerSettings, variables)
    plan = make_plan(worker_config(settings, cache), [settings])
    reference = _logits_on_cpu(plan.config.target)

    # A remote device may be a CPU, whose free memory moves with all else on its machine.
    used = devices.used_by(plan.config.target, plan.config.draft)
    gpus = [name for name in used if not rpc.is_remote(name)]
    free_before = devices.free_bytes(gpus)
    parts, _ = load(plan.config)
    assert parts.draft is not None
    pools = {"target": parts.target.pool, "draft": parts.draft.pool}
    models = {role: pool.model for role, pool in pools.items()}
    findings = list(check_logits(models["target"], reference))
    curves = {
        role: measure(model, _BATCH_SIZES, time.perf_counter) for role, model in models.items()
    }
    tune_interpreter()
    steps = list(_time_steps(parts, list(pools.values()), max_tokens))

    # Last, since a backend allocates scratch space when a pass first needs it.
    taken = {gpu: free_before[gpu] - free for gpu, free in devices.free_bytes(gpus).items()}
    allocated = {role: _allocated(model, plan.models[role]) for role, model in models.items()}
    findings = [
        check_placement(plan, allocated, describe_unused_gpus(plan.config.target)),
        *findings,
        *check_memory(plan, allocated, taken),
    ]
    return Inspection(devices.hardware(), findings, curves, pools["target"].costs.device, steps)


def _allocated(model: Model, config: ModelConfig) -> dict[str, Bytes]:
    assert isinstance(model, LlamaModel)
    return footprint.total(model.opened, config)


def _logits_on_cpu(config: ModelConfig) -> Logits:
    """Runs the probe on llama.cpp's own CPU kernels, with nothing repacked or quantized."""
    placement = replace(config.placement, overrides=(), split_mode="layer", repacks=False)
    plain = replace(config, cells=256, sequences=1, key_type="f16", value_type="f16")
    plain = replace(plain, gpu_layers=0, devices=(), tensor_split=None, placement=placement)
    with closing(LlamaModel(plain)) as model:
        return probe(model)


def _time_steps(parts: EngineParts, pools: list[KvPool], max_tokens: int) -> Iterator[StepTime]:
    engine = build_engine(parts)
    words = parts.target.pool.model.vocabulary_size - FIRST_WORD - _PROMPT_TOKENS
    random = np.random.default_rng(0)
    for slots in SLOT_COUNTS:
        for number, start in enumerate(FIRST_WORD + random.integers(words, size=slots)):
            prompt = list(range(start, start + _PROMPT_TOKENS))
            engine.admit(Job(id=f"{slots}.{number}", prompt=prompt, max_tokens=max_tokens))
        seconds, in_passes = np.mean(list(_full_steps(engine, pools)), axis=0)
        for number in range(slots):
            engine.cancel(f"{slots}.{number}")
        yield StepTime(slots, float(seconds), float(seconds - in_passes))


def _full_steps(engine: Engine, pools: list[KvPool]) -> Iterator[tuple[float, float]]:
    """Yields the seconds of each step and of its passes, from the last prefill to the first end."""
    while any(slot.state == "prompt" for slot in engine.report()):
        engine.step()
    engine.take_events()
    has_ended = False
    while not has_ended:
        start, before = time.perf_counter(), sum(pool.pass_seconds for pool in pools)
        engine.step()
        has_ended = any(not isinstance(event, Tokens) for _, event in engine.take_events())
        engine.report()
        yield time.perf_counter() - start, sum(pool.pass_seconds for pool in pools) - before
