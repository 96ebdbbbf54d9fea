"""What is particular to some kinds of head. Their drafts are in `test_against_llama_server.py`."""

from contextlib import ExitStack, closing, contextmanager

import llama_cpp
import numpy as np
import pytest

from tests.support import heads
from tests.support.checkpoints import model_config
from tests.support.rpc import connected, rpc_servers
from tests.worker.kv.real_models import EXACT
from worker.backend.head import HeadSpan
from worker.backend.llama.heads.kinds import HEAD_CLASSES
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span


@contextmanager
def opened(folder, kind, file, *, max_length=3, is_quantized=False, **options):
    """Yields a Qwen3 target, and a head that taps it."""

    def config(name, file):
        path = heads.write(folder / name, file, is_quantized=is_quantized)
        return model_config(path, **EXACT | options)

    with ExitStack() as stack:
        target = stack.enter_context(closing(LlamaModel(config("target.gguf", heads.qwen3()))))
        head = HEAD_CLASSES[kind](config("head.gguf", file), target, max_length)
        stack.enter_context(closing(head)).tap(True)
        yield target, head


def anchors_after_prompts(target, head, count):
    """Gives a block head `count` different prompts."""
    anchors = []
    for sequence in range(count):
        prompt = Span(sequence, 0, [heads.BOS, 10 + sequence, 50 + sequence], 0)
        target.decode([prompt])
        states = head.target_states([prompt])
        head.write([HeadSpan(*prompt[:3], states)])
        anchors.append(HeadSpan(sequence, 3, [heads.WORDS[0]], states[-1:], 1))
    return anchors


def first_logits(blocks):
    return np.array([block(())[0] for block in blocks])


@pytest.mark.parametrize(("kind", "longest"), [("dflash", 5), ("dspark", 6), ("lilicorr", 5)])
def test_blocks_that_outgrow_a_pass_are_the_same_in_several(kind, longest, tmp_path):
    with opened(tmp_path, kind, getattr(heads, kind)(), max_length=16) as (target, head):
        assert head.max_length == longest
        anchors = anchors_after_prompts(target, head, 3)
        together = first_logits(head.draft(anchors, longest))
        head.max_batch_size = 2 * heads.BLOCK
        assert np.allclose(first_logits(head.draft(anchors, longest)), together, atol=1e-3)
        assert [head.memory.length(each) for each in range(3)] == [3, 3, 3]


def test_dflash_scales_and_caps_its_logits_as_the_target_does(tmp_path):
    logits = []
    for keys in {}, {"logit_scale": 0.5, "final_logit_softcapping": 3.0}:
        with opened(tmp_path, "dflash", heads.dflash(keys)) as (target, head):
            logits.append(first_logits(head.draft(anchors_after_prompts(target, head, 1), 3)))
    assert np.allclose(logits[1], 3 * np.tanh(logits[0] / 6), atol=1e-4)


def test_a_head_can_use_the_output_layer_that_the_kernels_have_repacked(tmp_path):
    logits = []
    for is_quantized in False, True:
        with opened(tmp_path, "dflash", heads.dflash(), is_quantized=is_quantized) as pair:
            logits.append(first_logits(pair[1].draft(anchors_after_prompts(*pair, 4), 3)))
    assert np.abs(logits[0] - logits[1]).max() < 0.2 * np.abs(logits[0]).max()


def test_neither_a_head_nor_its_target_reuses_a_graph_that_an_rpc_server_has_dropped(tmp_path):
    """Either mistake ends this process."""
    with (
        rpc_servers(1) as servers,
        connected(servers),
        opened(tmp_path, "dflash", heads.dflash()) as (target, head),
    ):

        def step():
            target.memory.truncate(3, 0)
            return target.decode([Span(3, 0, [heads.BOS], 1)]).copy()

        anchors = anchors_after_prompts(target, head, 1)
        drafted = first_logits(head.draft(anchors, 3))
        LlamaModel(model_config(target.opened.path, **EXACT)).close()  # frees, as a target may
        assert np.allclose(first_logits(head.draft(anchors, 3)), drafted, atol=1e-3)
        before = step()
        head.close()
        assert np.allclose(step(), before, atol=1e-3)


def test_a_draft_model_reuses_no_graph_that_its_target_made_an_rpc_server_drop(tmp_path):
    """The mistake ends this process."""
    config = model_config(heads.write(tmp_path / "model.gguf", heads.llama()), **EXACT)

    def step(model):
        model.memory.truncate(0, 0)
        return model.decode([Span(0, 0, [heads.BOS], 1)]).copy()

    with (
        rpc_servers(1) as servers,
        connected(servers),
        closing(LlamaModel(config)) as target,
        closing(LlamaModel(config)) as draft,
    ):
        expected, *_ = map(step, (target, draft, target, draft))
        for layer in range(heads.LAYERS):  # so that the target's buffer must grow
            llama_cpp.llama_set_embeddings_layer_inp(target.opened.context, layer, True)
        step(target)
        assert np.allclose(step(draft), expected, atol=1e-3)


def test_the_drafts_of_several_mtp_layers_fit_in_a_small_batch(tmp_path):
    path = heads.write(tmp_path / "model.gguf", heads.step35())
    config = model_config(path, loads_mtp=True, sequences=8, micro_batch_size=8, **EXACT)
    with (
        closing(LlamaModel(config)) as target,
        closing(HEAD_CLASSES["mtp"](config, target, 3)) as head,
    ):
        states = np.ones((8, heads.WIDTH), np.float32)
        for depth in range(head.max_length):
            spans = [HeadSpan(n, depth, [heads.BOS], states[[n]], 1, depth) for n in range(8)]
            logits, states = head.decode(spans)
        assert (head.max_length, len(logits)) == (2, 8)
