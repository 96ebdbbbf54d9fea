"""Real embedding models, from their repositories to the API, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.convert_extra.test_real_converter import save_model
from tests.support.processes import Server

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "A cat sleeps for most of the day, and hunts at dusk.",
    "Crème brûlée à la française, naïve façade, Ångström, İstanbul, Straße",
    "Cafe\u0301 with a combining accent, a soft\u00adhyphen and a zero\u200bwidth space",
    "北京是中国的首都，人口超过两千万。",
    "東京は日本の首都です。がぎぐ、パピプ",
    "서울은 대한민국의 수도입니다",
    "दिल्ली भारत की राजधानी है",
    "Москва — столица России. ΟΔΥΣΣΕΥΣ. مرحبا بالعالم",
    "I love it 😀🎉 so much 👨‍👩‍👧 ❤️",
    "def f(x):\n\treturn x**2  # $5 <b>&amp;</b> https://example.com/a?b=c",
    "a" * 150 + " is one long word",
    " ",
    " ".join(f"In year {year} the river flooded the old town again." for year in range(1900, 1945)),
]
QUERIES = ["How many people live in Berlin?", "what do cats do all day", "中国的首都", "dessert 😀"]


@pytest.fixture
def serve(cleanup):
    def serve(*flags):
        server = Server("up", *flags, "-t", "1")
        cleanup.callback(server.close)
        return server

    return serve


def scores_of(server, query, documents):
    reply = server.http.post("/v1/rerank", json={"query": query, "documents": documents}).json()
    return {result["index"]: result["relevance_score"] for result in reply["results"]}


@torch.no_grad()
def test_all_minilm_gives_the_reference_vectors(serve):
    """sentence-transformers takes the mean of this model's states, and scales it to length 1."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model, texts = transformers.AutoModel.from_pretrained(EMBEDDER), TEXTS + QUERIES
    inputs = [tokenizer(text, return_tensors="pt") for text in texts]
    means = torch.cat([model(**each).last_hidden_state.mean(1) for each in inputs])
    expected = torch.nn.functional.normalize(means).numpy()

    reply = serve("-hf", EMBEDDER).sdk.embeddings.create(model=EMBEDDER, input=texts)
    vectors = np.array([entry.embedding for entry in reply.data])
    cosines = (vectors * expected).sum(axis=1)
    print(f"least cosine {cosines.min():.7f}, longest {max(i.input_ids.numel() for i in inputs)}")
    assert reply.usage.prompt_tokens == sum(each.input_ids.numel() for each in inputs)
    assert cosines.min() >= 0.999
    count = len(TEXTS)
    own, reference = (np.argsort(each[count:] @ each[:count].T) for each in (vectors, expected))
    np.testing.assert_array_equal(own, reference)


@torch.no_grad()
def test_ms_marco_gives_the_reference_scores(serve):
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    server = serve("-hf", RERANKER)
    for query in QUERIES:
        pairs = (tokenizer(query, text, return_tensors="pt") for text in TEXTS)
        expected = np.array([model(**pair).logits.item() for pair in pairs])
        scores = scores_of(server, query, TEXTS)
        error = max(abs(score - expected[index]) for index, score in scores.items())
        print(f"largest error {error:.4f}, least gap {np.diff(np.sort(expected)).min():.4f}")
        assert error < 0.02
        assert np.diff(expected[list(scores)]).max() < 0.005  # the same order, but for near-ties


@torch.no_grad()
def test_a_qwen3_reranker_gives_the_probability_of_yes(serve, tmp_path, small_checkpoint):
    model = save_model(folder := tmp_path / "model", small_checkpoint)
    (folder / "README.md").write_text("# Qwen3-Reranker\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    server = serve("-m", f"{folder}:F32", "-ub", "64", "--cache-dir", tmp_path / "cache")
    template, answers = server.get("/props")["chat_template"], ["yes", "no"]
    for index, score in scores_of(server, QUERIES[0], TEXTS[:3]).items():
        text = template.format(query=QUERIES[0], document=TEXTS[index])
        logits = model(tokenizer(text, return_tensors="pt").input_ids).logits[0, -1]
        expected = logits[tokenizer.convert_tokens_to_ids(answers)].softmax(0)[0].item()
        assert score == pytest.approx(expected, abs=0.005)
