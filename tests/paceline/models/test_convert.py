"""The converter against a NumPy forward pass and the reference tokenizers."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from common.protocol.card import ModelCard
from paceline.models.convert import Checkpoint
from paceline.models.convert_tokenizer import _LLAMA3_SPLIT, NotConvertibleError
from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.models.safetensors import read_tensors
from tests.support.checkpoints import forward, model_config, sentencepiece_model, write_checkpoint
from tests.support.reference_tokenizer import reference_tokenizer
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span

TEXT = "It's 12345 o'clock,  isn't it?\r\n\n\tdef f(x):\n        return x**2 # 안녕 👩‍👩‍👧 café "
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def convert(folder, quant="F32"):
    return pull(parse_reference(f"{folder}:{quant}"), folder.parent / "cache")


def logits_of(path, tokens):
    model = LlamaModel(model_config(path, key_type="f32", value_type="f32", flash_attention="off"))
    logits = model.decode([Span(0, 0, tokens, len(tokens))]).copy()
    model.close()
    return logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "BF16", "tie_word_embeddings": True},
        {"kind": "F16", "shards": 3, "attention_bias": True},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ],
    ids=str,
)
def test_a_converted_model_gives_the_logits_of_a_numpy_forward_pass(tmp_path, options):
    config, weights = write_checkpoint(tmp_path / "model", **options)
    tokens = list(range(100, 160))
    expected = forward(config, weights, tokens)
    assert np.abs(logits_of(convert(tmp_path / "model"), tokens) - expected).max() < 0.01


def test_smollm2_at_q8_0_stays_close_to_its_checkpoint(small_model, small_checkpoint):
    config = json.loads((small_checkpoint / "config.json").read_text())
    tensors = read_tensors(small_checkpoint / "model.safetensors")
    weights = {name: tensor.as_float32() for name, tensor in tensors.items()}
    tokenizer = reference_tokenizer((small_checkpoint / "tokenizer.json").read_text())
    tokens = list(
        tokenizer.encode("The capital of France is Paris, and the capital of Italy is").ids
    )

    def log_softmax(logits):
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    exact, ours = map(
        log_softmax, (forward(config, weights, tokens), logits_of(small_model, tokens))
    )
    assert (np.exp(exact) * (exact - ours)).sum(-1).mean() < 0.02  # KL divergence
    assert tokenizer.decode([int(ours[-1].argmax())]) == " Rome"


def byte_level(use_regex):
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


LLAMA3_SPLITTER = {
    "type": "Sequence",
    "pretokenizers": [
        {
            "type": "Split",
            "pattern": {"Regex": _LLAMA3_SPLIT},
            "behavior": "Isolated",
            "invert": False,
        },
        byte_level(False),
    ],
}


def with_byte_level_tokenizer(folder, source, splitter=None, **model):
    write_checkpoint(folder, vocab_size=49152, tie_word_embeddings=True)
    (folder / "tokenizer.model").unlink()
    shutil.copy(source / "tokenizer_config.json", folder)
    definition = json.loads((source / "tokenizer.json").read_bytes())
    definition["pre_tokenizer"] = splitter or definition["pre_tokenizer"]
    definition["model"] |= model
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.mark.parametrize(
    ("name", "splitter"),
    [("smollm", None), ("gpt-2", byte_level(True)), ("llama-bpe", LLAMA3_SPLITTER)],
)
def test_a_byte_level_tokenizer_gives_the_ids_of_the_tokenizers_library(
    tmp_path, small_checkpoint, name, splitter
):
    folder = with_byte_level_tokenizer(
        tmp_path / "model", small_checkpoint, splitter, ignore_merges=name == "llama-bpe"
    )
    header = GgufHeader.read(convert(folder))
    vocabulary, text = Vocabulary(header), f"<|im_start|>{TEXT}<|im_end|>"
    tokens = vocabulary.tokenize(text, parse_control=True)
    assert header.get("tokenizer.ggml.pre") == name
    assert tokens == list(
        reference_tokenizer((folder / "tokenizer.json").read_text()).encode(text).ids
    )
    assert b"".join(map(vocabulary.piece, tokens)).decode() == TEXT
    assert (vocabulary.eos, vocabulary.adds_bos) == (2, False)


def test_a_sentencepiece_tokenizer_gives_the_ids_of_its_library(tiny_model):
    reference = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    vocabulary = Vocabulary(GgufHeader.read(tiny_model))
    assert vocabulary.tokenize(TEXT, parse_control=False) == reference.encode(TEXT)


def test_the_checkpoints_own_sampling_and_end_tokens_are_kept(tmp_path):
    write_checkpoint(tmp_path / "model")
    generation = {"temperature": 0.5, "top_k": 7.0, "eos_token_id": [2, 300]}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(generation))
    header = GgufHeader.read(convert(tmp_path / "model"))
    assert ModelCard.of("m", header, 9).recommended_sampling == {"temperature": 0.5, "top_k": 7}
    assert {2, 300} <= Vocabulary(header).end_tokens


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, "its architecture is Qwen2ForCausalLM"),
        ({"rope_scaling": {"type": "dynamic"}}, "its RoPE scaling is dynamic"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"tokenizer": b"junk"}, "not SentencePiece"),
    ],
)
def test_what_is_left_to_llama_cpps_converter_says_why(tmp_path, options, reason):
    write_checkpoint(tmp_path / "model", **options)
    with pytest.raises(NotConvertibleError, match=reason):
        Checkpoint(tmp_path / "model", "model")


def test_other_tokenizers_are_left_to_llama_cpps_converter(tmp_path, small_checkpoint):
    write_checkpoint(tmp_path / "unigram", tokenizer=sentencepiece_model(kind="unigram"))
    with_byte_level_tokenizer(tmp_path / "words", small_checkpoint, {"type": "Whitespace"})
    for name in ("unigram", "words"):
        with pytest.raises(NotConvertibleError, match="tokenizer"):
            Checkpoint(tmp_path / name, name)


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({"num_hidden_layers": 3}, "blk.2"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "original_max"),
    ],
)
def test_what_a_checkpoint_lacks_is_named(tmp_path, options, lacking):
    write_checkpoint(tmp_path / "model", **options)
    with pytest.raises(SetupError, match=f"lack.*{lacking}"):
        convert(tmp_path / "model")


def test_truncated_weights_are_named_and_nothing_is_cached(tmp_path):
    write_checkpoint(tmp_path / "model")
    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(SetupError, match=r"model\.safetensors: it is truncated"):
        convert(tmp_path / "model")
    assert list(tmp_path.glob("cache/**/*.gguf")) == []
