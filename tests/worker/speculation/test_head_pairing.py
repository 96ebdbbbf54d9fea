"""Which trained heads fit which targets, judged by their headers."""

import numpy as np
import pytest

from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import head_kind
from tests.support import heads
from tests.support.heads import LAYERS, SIZE, WIDTH, changed, mtp_alone
from tests.support.llama_cpp_graphs import with_in_graph, with_mtp_graph
from worker.speculation import head_support
from worker.speculation.head_pairing import misfit


def test_the_architectures_that_feed_heads_are_those_of_the_pinned_llama_cpp():
    assert with_in_graph(r"t_layer_inp\[il] +=") == head_support.TAPS_LAYERS
    assert with_in_graph(r"t_layer_inp\[n_layer] +=") == head_support.TAPS_LAST_OUTPUT
    assert with_in_graph(r"t_h_nextn +=") == head_support.GIVES_FINAL_STATE
    single = with_mtp_graph("n_layer_nextn == 1")
    assert single == head_support.RUNS_ONE_MTP_LAYER
    assert with_mtp_graph() - single == head_support.RUNS_MTP_LAYERS


@pytest.mark.parametrize("name", heads.PAIRS)
def test_each_kind_is_told_from_a_model_and_fits_its_target(tmp_path, name):
    pair = heads.write_pair(tmp_path, name)
    target = GgufHeader.read(pair.target)
    head = GgufHeader.read(pair.head) if pair.head else target
    kind = name.partition("-")[0]
    assert head_kind(target) is None
    assert head_kind(head) == (kind if pair.head else None)
    assert misfit(target, head, kind) is None


EAGLE3, DFLASH, ASSISTANT = heads.eagle3(), heads.dflash(), heads.gemma4_assistant()
REDUCED, MELLUM = heads.eagle3(is_reduced=True), heads.mellum()
LLAMA, GEMMA4 = heads.llama(), heads.gemma4()
MISFITS = {
    "cannot tap in a qwen2 model": (heads.qwen2(), EAGLE3),
    "which llama.cpp cannot tap": (heads.qwen2(), DFLASH),
    "layer 9, and the target offers layers 0 to 3": (LLAMA, heads.eagle3((1, 2, 9))),
    "layer 4, and the target offers layers 0 to 3": (LLAMA, heads.eagle3((1, 2, LAYERS))),
    "reads layer 4": (heads.qwen35(), heads.dflash({"target_layers": [1, LAYERS]})),
    "reads layer -1": (LLAMA, heads.eagle3((-1, 1, 2))),
    "reads 2 layers": (LLAMA, heads.eagle3((1, 2))),
    "names no layers": (LLAMA, changed(DFLASH, {"target_layers": None})),
    "wrong type": (LLAMA, changed(DFLASH, {"target_layers": "all"})),
    "has 2 layers": (LLAMA, changed(EAGLE3, {"block_count": 2})),
    "size of 96, and the target's is 64": (LLAMA, changed(EAGLE3, {"target_hidden_size": 96})),
    "hidden size of 32": (LLAMA, heads.dflash({"embedding_length": 32})),
    "lacks token_embd.weight": (LLAMA, changed(REDUCED, tensors={"token_embd.weight": None})),
    "lacks output.weight": (LLAMA, changed(DFLASH, tensors={"d2t": np.arange(8)})),
    "not of type I64": (LLAMA, changed(REDUCED, tensors={"d2t": np.arange(32, dtype=np.int32)})),
    f"for 99 of {SIZE}": (LLAMA, changed(EAGLE3, tensors={"token_embd.weight": (99, WIDTH)})),
    "no mask token": (LLAMA, changed(DFLASH, {"/tokenizer.ggml.mask_token_id": None})),
    "no block size": (LLAMA, changed(heads.dspark(), {"block_size": None})),
    "block size of 1": (LLAMA, heads.dflash({"block_size": 1})),
    "needs it in F32": (
        LLAMA,
        changed(
            heads.lilicorr(), tensors={"lilicorr.rank_embedding.weight": np.ones(8, np.float16)}
        ),
    ),
    "for a gemma4 model, and the target is llama": (LLAMA, ASSISTANT),
    "hidden size of 128": (GEMMA4, changed(ASSISTANT, {"embedding_length_out": 128})),
    "key_length_swa is 16": (GEMMA4, changed(ASSISTANT, {"attention.key_length_swa": 16})),
    "head_count_kv is 1": (GEMMA4, changed(ASSISTANT, {"attention.head_count_kv": [2, 1]})),
    "last two layers": (
        changed(GEMMA4, {"attention.sliding_window_pattern": [False, True] * 2}),
        ASSISTANT,
    ),
    "for a mellum model, and the target is qwen35": (heads.qwen35(), mtp_alone(MELLUM)),
    "stripped": (changed(MELLUM, tensors={"blk.2.nextn.eh_proj.weight": None}), None),
    "MTP layers of a llama model": (MELLUM._replace(architecture="llama"), None),
    "has 3 MTP layers": (heads.step35()._replace(architecture="mellum"), None),
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_misfit_is_named(tmp_path, reason):
    target, head = (
        file and GgufHeader.read(heads.write(tmp_path / f"{number}.gguf", file))
        for number, file in enumerate(MISFITS[reason])
    )
    assert reason in misfit(target, head or target, head_kind(head) if head else "mtp")


def test_a_head_needs_as_many_tokens_as_the_target(tmp_path, tiny_model):
    head = GgufHeader.read(heads.write(tmp_path / "head.gguf", DFLASH))
    target = GgufHeader.read(heads.write(tmp_path / "target.gguf", LLAMA))
    tokens = {"tokenizer.ggml.tokens": GgufHeader.read(tiny_model).entries["tokenizer.ggml.tokens"]}
    assert "264 tokens, and the target 600" in misfit(
        GgufHeader(target.entries | tokens), head, "dflash"
    )


def test_a_head_may_have_another_type_of_tokenizer_and_a_few_renamed_tokens(tmp_path):
    def header(file, spare):
        tokens = {f"<{name}>": 1 for name in spare}
        return GgufHeader.read(heads.write(tmp_path / spare, file, more_tokens=tokens))

    target = header(LLAMA, "abcd").with_value("tokenizer.ggml.model", "gemma4")
    assert misfit(target, header(heads.eagle3(), "abcX"), "eagle3") is None
    assert "differs in 3 tokens: token 265 is '<X>', and the target's '<b>'" in misfit(
        target, header(heads.eagle3(), "aXYZ"), "eagle3"
    )
