"""The memory plan of a trained head, against what llama.cpp allocates when it really loads one."""

from contextlib import closing

import numpy as np
import pytest

from paceline.memory_report import describe, make_plan
from paceline.settings.build_worker_config import worker_config
from tests.support import heads
from tests.support.rpc import endpoints, rpc_servers
from tests.support.settings import settings
from worker.backend.llama import footprint, rpc
from worker.backend.llama.footprint import COMPUTE, KV, WEIGHTS
from worker.backend.llama.heads.kinds import HEAD_CLASSES
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.head_startup import attach_head


def plan_of(line, cache):
    given = settings(f"{line} -c 4096 -t 1")
    return make_plan(worker_config(given, cache), [given])


@pytest.mark.parametrize("name", heads.PAIRS)
def test_the_plan_has_what_a_head_and_its_target_allocate(tmp_path, name):
    _, target, head = heads.write_pair(tmp_path, name, is_quantized=True)
    plan = plan_of(f"-m {target}" + (f" -md {head}" if head else ""), tmp_path)
    config = plan.config
    with closing(LlamaModel(config.target)) as model:
        kind = HEAD_CLASSES[config.head.kind]
        with closing(kind(config.head.model, model, config.drafting.max_length)) as loaded:
            loaded.tap(True)
            model.decode([Span(0, 0, [heads.BOS] * 8, 1)])  # llama.cpp now makes room for the taps
            of_target = footprint.total(model.opened, config.target)["CPU"]
            of_head = loaded.allocated["CPU"].copy()
    if not head:
        of_head[WEIGHTS] = 0  # they are the target's, which llama.cpp reports again
    actual, planned = of_target + of_head, sum(sizes["CPU"] for sizes in plan.sizes.values())
    assert planned[WEIGHTS].sum() == pytest.approx(actual[WEIGHTS].sum(), rel=0.05)
    assert planned[KV] == pytest.approx(actual[KV], rel=0.05)
    assert actual[COMPUTE] <= planned[COMPUTE] <= 1.3 * actual[COMPUTE]
    assert plan.sizes["head"]["CPU"][WEIGHTS].any()
    assert bool(plan.sizes["head"]["CPU"][KV]) == (config.head.kind != "gemma4")
    assert any(line.split()[:2] == ["head", "CPU"] for line in describe(plan))


def test_a_models_own_head_takes_nothing_while_speculation_is_off(tmp_path):
    target = heads.write(tmp_path / "target.gguf", heads.mellum())
    on, off = (plan_of(f"-m {target} --speculate {how}", tmp_path) for how in ("auto", "off"))
    assert list(off.sizes) == ["target"]
    assert np.array_equal(*(plan.sizes["target"]["CPU"][WEIGHTS] for plan in (on, off)))
    assert off.needed["CPU"] < on.needed["CPU"] - on.sizes["head"]["CPU"][KV]


def test_ctkd_shrinks_a_heads_kv_and_not_the_targets(tmp_path):
    target = heads.write(tmp_path / "target.gguf", heads.mellum())
    full, small = (plan_of(f"-m {target} -ctkd {t} -ctvd {t}", tmp_path) for t in ("f16", "q8_0"))
    shares = {
        role: small.sizes[role]["CPU"][KV] / full.sizes[role]["CPU"][KV] for role in full.sizes
    }
    assert shares == pytest.approx({"target": 1, "head": 34 / 64}, rel=0.01)


@pytest.mark.parametrize(
    ("file", "missing"),
    [(heads.mtp_alone(heads.qwen35(has_head=True)), "blk.4.nextn.enorm"), (heads.eagle3(), "fc")],
)
def test_a_head_that_lacks_a_tensor_is_left_out_with_one_line(tmp_path, caplog, file, missing):
    target = heads.write(tmp_path / "target.gguf", heads.qwen35())
    head = heads.write(
        tmp_path / "h.gguf", heads.changed(file, tensors={f"{missing}.weight": None})
    )
    config = plan_of(f"-m {target} -md {head}", tmp_path).config
    assert config.head is None
    (message,) = caplog.messages
    assert message.startswith("the head is not used")
    assert f"{missing}.weight" in message


@pytest.fixture(scope="module")
def servers():
    with rpc_servers(2) as servers:
        yield endpoints(servers)
        rpc.connect(None)


@pytest.mark.parametrize("name", ["eagle3", "dflash", "gemma4"])
@pytest.mark.parametrize(
    ("flags", "device"),
    [("", "RPC1"), ("-dev RPC0 -devd none", "CPU"), ("-dev none -devd RPC0", "RPC0")],
)
def test_a_head_runs_where_the_flags_or_the_fit_put_it(tmp_path, servers, name, flags, device):
    """These heads use the target's embeddings, output layer or KV, wherever those are."""
    _, target, head = heads.write_pair(tmp_path, name, is_quantized=True)
    plan = plan_of(f"-m {target} -md {head} --rpc {servers} {flags}", tmp_path)
    assert plan.sizes["head"][device][WEIGHTS].any()
    with closing(LlamaModel(plan.config.target)) as model:
        loaded = attach_head(plan.config.head, model, 4).follower.head  # which runs its passes
        assert loaded.allocated[device][WEIGHTS].sum() == pytest.approx(
            plan.sizes["head"][device][WEIGHTS].sum(), rel=0.05
        )
