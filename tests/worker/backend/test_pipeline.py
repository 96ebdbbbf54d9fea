"""Batches of several micro-batches, and the GPU planner, on real RPC devices."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.checkpoints import model_config
from tests.support.rpc import connected, rpc_servers
from tests.support.scripted import Driver, job
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.config import Drafting, Placement
from worker.costs.calibration import COARSE_SIZES
from worker.costs.curve import CostCurve, DeviceCosts
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.slots.slot import WorkerVocabulary
from worker.startup import measured_pool


@pytest.fixture(scope="module")
def load(tiny_model):
    def load(**options):
        sizes = {"batch_size": 128, "micro_batch_size": 32, "threads": 1}
        return closing(LlamaModel(model_config(tiny_model, **sizes | options)))

    with rpc_servers(2) as servers, connected(servers):
        yield load


@pytest.mark.parametrize(
    "options",
    [
        {"devices": ()},
        {"devices": ("RPC0",)},
        {"gpu_layers": 1},
        {"offloads_kv": False},
        {"placement": Placement(overrides=(("ffn_up", "CPU"),))},
    ],
)
def test_where_nothing_pipelines_a_batch_is_one_micro_batch(load, options):
    with load(**options) as model:
        assert model.max_batch_size == 32


def test_on_two_devices_a_batch_of_several_micro_batches_gives_the_same_logits(load, caplog):
    tokens = list(range(10, 110))
    with load(devices=()) as model:
        for start in range(0, 100, 25):
            expected = model.decode([Span(0, start, tokens[start : start + 25], 2)]).copy()
    with caplog.at_level("DEBUG"), load() as model:
        assert model.max_batch_size == 128
        logits = model.decode([Span(1, 0, [5], 1), Span(0, 0, tokens, 2)])[1:]
        assert np.abs(logits - expected).max() < 0.05 * np.ptp(expected)
    assert "pipeline parallelism enabled" in caplog.text


def test_only_a_model_with_a_device_is_measured_as_a_gpu(load, tmp_path):
    for options, has_device in [({"devices": ()}, False), ({"gpu_layers": 0}, True), ({}, True)]:
        with load(**options) as model:
            pool = measured_pool(model, tmp_path / "costs", COARSE_SIZES)
            assert (pool.costs.device is not None) == has_device
            assert [model.memory.length(sequence) for sequence in range(4)] == [0] * 4


def test_padding_and_recomputed_draft_tokens_change_no_reply_on_llama_cpp(load):
    def cache(model, seconds):
        device = DeviceCosts(replay_saving=seconds / 2, capture_seconds=seconds / 2)
        curve = CostCurve({1: seconds, 32: 1.02 * seconds}, model.max_batch_size, device)
        return PrefixCache(KvPool(model, curve, lambda: 0.0))  # so the curve stays as given

    def replies(drafting):
        with load(devices=("RPC0",)) as target, load(devices=("RPC1",)) as draft:
            parts = EngineParts(
                target=cache(target, 1.0),
                draft=cache(draft, 0.1),
                drafting=drafting,
                vocabulary=WorkerVocabulary(lambda _: b"", frozenset()),
                slot_count=2,
            )
            driver = Driver(build_engine(parts))
            # With noise, two tokens are seldom as close as the logits of a random model.
            driver.run(*(job(str(n), range(10 + n, 20), 24, temperature=1, seed=n) for n in (0, 1)))
        return list(driver.results.values())

    plain, drafted = replies(None), replies(Drafting(max_length=6))
    assert [each.ids for each in drafted] == [each.ids for each in plain]
    assert all(each.ending.timings.accepted > 12 for each in drafted)
