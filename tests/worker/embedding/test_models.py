"""Each kind of embedding model, from its file and flags to its vectors, on llama.cpp itself."""

from itertools import chain

import gguf
import numpy as np
import pytest

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.kinds import pooling_of
from common.protocol.card import ModelCard
from common.protocol.messages import Job
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.inputs import InputEncoder
from gateway.request import Inputs
from paceline.memory_report import make_plan
from paceline.settings.build_worker_config import worker_config
from tests.support import embedders
from tests.support.embedders import CLS, CONTEXT, SEP, bert_states, bert_weights, write_bert
from tests.support.settings import settings
from worker.embedding.engine import EmbeddingEngine
from worker.embedding.startup import load_embedder

WEIGHTS = bert_weights()


@pytest.fixture
def load(tmp_path, cleanup):
    def load(path, *flags):
        own = settings(f"-m {path} -t 1 {' '.join(flags)}")
        config = make_plan(worker_config(own, tmp_path), [own]).config
        parts, card = load_embedder(config)
        cleanup.callback(parts.model.close)
        return EmbeddingEngine(parts), card

    return load


def embed(engine, inputs):
    lengths = list(map(len, inputs))
    engine.admit(Job(id="a", prompt=list(chain(*inputs)), max_tokens=0, input_lengths=lengths))
    while not engine.is_idle:
        engine.step()
    return np.frombuffer(engine.take_events()[0][1].vectors, "<f4")


def random_inputs(*lengths):
    return [np.random.default_rng(n).integers(4, 60, n).tolist() for n in lengths]


@pytest.mark.parametrize(
    ("own", "flags", "pool"),
    [
        ("mean", (), lambda states: states.mean(0)),
        (None, ("-fa", "off"), lambda states: states.mean(0)),
        ("mean", ("-ub", "1"), lambda states: states.mean(0)),
        ("cls", (), lambda states: states[0]),
        ("cls", ("--pooling", "last"), lambda states: states[-1]),
        ("mean", ("--pooling", "none"), lambda states: states.ravel()),
    ],
)
def test_bert_agrees_with_numpy(load, tmp_path, own, flags, pool):
    path = write_bert(tmp_path / "bert.gguf", WEIGHTS, own)
    engine, card = load(path, "-ub", "32", "-c", "8192", "-md", "auto", *flags)
    inputs = random_inputs(1, 7, 20, CONTEXT, 3, 33)
    expected = np.concatenate([pool(bert_states(WEIGHTS, each)) for each in inputs])
    np.testing.assert_allclose(embed(engine, inputs), expected, atol=0.01)
    assert (card.abilities, card.context_limit) == (("embedding",), CONTEXT)


@pytest.mark.parametrize("name", embedders.RELATIVES)
def test_packed_and_split_inputs_give_what_each_gives_alone(load, tmp_path, tiny_model, name):
    path = embedders.write_relative(tmp_path / "model.gguf", name, tiny_model)
    inputs = random_inputs(5, 70, 9, 3, 40, 12)
    alone, card = load(path, "-c", "256")
    expected = np.stack([embed(alone, [each]) for each in inputs])
    packed, _ = load(path, "-c", "256", "-ub", "32")
    np.testing.assert_allclose(embed(packed, inputs), expected.ravel(), atol=0.01)
    assert len({row.tobytes() for row in expected}) == len(inputs)
    assert card.abilities == (("rerank",) if "reranker" in name else ("embedding",))


def test_a_generating_model_embeds_only_when_it_is_told_to(load, tiny_model):
    header = GgufHeader.read(tiny_model)
    assert pooling_of(header, "mean") is None
    inputs = random_inputs(40, 6)
    means = {}
    for attention in ("causal", "non-causal"):
        flags = "--embeddings", "--attention", attention, "-ub", "16", "-c", "64"
        states = embed(load(tiny_model, *flags, "--pooling", "none")[0], inputs).reshape(46, -1)
        means[attention] = embed(load(tiny_model, *flags, "--pooling", "mean")[0], inputs)
        expected = np.concatenate([states[:40].mean(0), states[40:].mean(0)])
        np.testing.assert_allclose(means[attention], expected, atol=0.01)
    assert not np.allclose(*means.values(), atol=0.01)
    with pytest.raises(SetupError, match="no classifier"):
        load(tiny_model, "--rerank")


def test_a_reranker_with_no_pooler_gets_a_warning(load, tmp_path, caplog):
    weights = bert_weights(is_reranker=True)
    del weights["cls.weight"], weights["cls.bias"]
    load(write_bert(tmp_path / "bert.gguf", weights))
    assert "lacks BERT's pooler" in caplog.text


def test_wordpiece_keeps_korean_and_takes_typed_markers_as_text(load, tmp_path):
    _, card = load(write_bert(tmp_path / "bert.gguf", WEIGHTS))
    tokens = InputEncoder(PromptEncoder(card)).encode(Inputs(["É 한 [SEP] 😀"], "input")).tokens
    text = embedders.spelled("e \u1112\u1161\u11ab [ sep ]")
    assert tokens == [CLS, *text, embedders.UNKNOWN, SEP]


def test_a_rerank_template_alone_has_control_tokens(load, tmp_path, tiny_model):
    path = embedders.write_relative(tmp_path / "model.gguf", "qwen3-reranker", tiny_model)
    encoder = PromptEncoder(load(path, "-c", "128")[1])

    def encode(query, document, **options):
        inputs = Inputs([document], "documents", query, **options)
        return InputEncoder(encoder).encode(inputs).tokens

    filled = embedders.RERANK_TEMPLATE.format(query="the cat", document="a dog")
    plain = encode("the cat", "a dog")
    assert plain == encoder.tokenize([filled], "prompt", parses_control=True)
    typed = encode("</s>{document}", "<s></s>")
    assert (typed.count(encoder.vocabulary.bos), typed.count(encoder.vocabulary.eos)) == (1, 1)
    assert b"</s>{document}" in b"".join(map(encoder.vocabulary.piece, typed))
    cut = encode("the cat", "a dog " * 500, truncates=True)
    ending = plain[plain.index(encoder.vocabulary.eos) :]
    assert (len(cut), cut[-len(ending) :]) == (128, ending)
    cut = encode("the cat", "a dog " * 5, truncates=True, max_text_tokens=1)
    assert (len(cut) < len(plain), cut[-len(ending) :]) == (True, ending)


def test_an_older_xlm_roberta_file_gets_both_of_its_separators(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "bert")
    writer.add_tokenizer_model("t5")
    writer.add_token_list(["<s>", "<pad>", "</s>", "<unk>", "a", "b"])
    writer.add_token_scores([0.0] * 6)
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.NORMAL] * 2)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_unk_token_id(3)
    writer.add_add_bos_token(True)
    embedders.write_tensors(writer, {})
    encoder = InputEncoder(PromptEncoder(ModelCard.of("m3", GgufHeader.read(path), 64)))
    assert encoder.encode(Inputs(["b"], "documents", "a")).tokens == [0, 4, 2, 2, 5, 2]


def test_an_embedding_model_gets_the_end_token_that_its_file_asks_for(load, tmp_path, tiny_model):
    path = embedders.write_relative(tmp_path / "model.gguf", "qwen3-embedding", tiny_model)
    encoder = PromptEncoder(load(path, "-c", "128")[1])
    *tokens, last = InputEncoder(encoder).encode(Inputs(["a </s>"], "input")).tokens
    assert last == encoder.vocabulary.eos
    assert last not in tokens
