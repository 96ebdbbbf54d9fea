"""Embeddings and reranking through a real gateway, Redis and workers, on a tiny BERT."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import httpx2
import numpy as np
import openai
import pytest

from common.broker.connection import connect
from common.broker.worker_side import WorkerBroker
from paceline.settings.build_worker_config import worker_config
from tests.support import embedders
from tests.support.embedders import CLS, CONTEXT, SEP, WIDTH, bert_weights, spelled, write_bert
from tests.support.processes import Process
from tests.support.settings import settings
from tests.support.waiting import wait_for
from worker.embedding.startup import load_embedder
from worker.main import Worker

WEIGHTS, RERANKER = bert_weights(), bert_weights(is_reranker=True)
TEXTS = ["a cat", "the quick brown fox", "dogs bark at night", "z"]
MANY = [f"{'abcdefgh'[n % 8]} {'xyz' * 20} {'abcdefg'[n % 7]}" for n in range(1500)]


def expected(texts):
    known = {text: embedders.bert_embedding(WEIGHTS, text) for text in set(texts)}
    return pytest.approx(np.stack([known[text] for text in texts]), abs=0.002)


def vectors(response):
    assert response.status_code == 200, response.text
    return np.array([entry["embedding"] for entry in response.json()["data"]])


class Gated:
    """A model that runs a pass only while its gate is open."""

    def __init__(self, model):
        self._model, self.gate, self.passes = model, threading.Event(), []
        self.closes_at = None  # a number of passes
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self._model, name)

    def embed(self, pieces):
        if len(self.passes) == self.closes_at:
            self.gate.clear()
        self.gate.wait()
        self.passes.append([piece.tokens for piece in pieces])
        return self._model.embed(pieces)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    write_bert(folder / "bert.gguf", WEIGHTS, "mean")
    write_bert(folder / "reranker.gguf", RERANKER)
    return folder


@pytest.fixture
def start(broker, gateway, folder):
    """Starts a worker on a thread, and returns it with its model."""

    def start(file="bert", *flags):
        own = settings(f"-m {folder / file}.gguf -t 1 {' '.join(flags)}")
        parts, card = load_embedder(worker_config(own, folder))
        model, name = Gated(parts.model), f"worker-{len(started)}"
        worker = Worker(replace(parts, model=model), WorkerBroker(connect(broker.url), name, card))
        started.append(threading.Thread(target=worker.serve))
        started[-1].start()
        for undo in (parts.model.close, started[-1].join, worker.link.close, model.gate.set):
            stack.callback(undo)
        wait_for(lambda: name in {slot["worker"] for slot in gateway.get("/slots")})
        gateway.http.get("/health")
        return worker, model

    started = []
    with ExitStack() as stack:
        yield start


@pytest.fixture
def post_later(gateway):
    with ThreadPoolExecutor() as pool:
        yield lambda **body: pool.submit(gateway.http.post, "/v1/embeddings", json=body)


def test_the_sdk_gets_numpys_vectors_for_every_form_of_input(gateway, start):
    start()

    def create(given, **options):
        reply = gateway.sdk.embeddings.create(model="bert", input=given, **options)
        assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
        return np.array([entry.embedding for entry in reply.data]), reply.usage.prompt_tokens

    ids = [[CLS, *spelled(text), SEP] for text in TEXTS]
    for given in (TEXTS, ids):
        for options in ({}, {"encoding_format": "float"}):
            assert create(given, **options) == (expected(TEXTS), sum(map(len, ids)))
    for given in ("A cat", ids[0]):
        assert create(given) == (expected(TEXTS[:1]), len(ids[0]))
    first = create(TEXTS)[0][:, :8]
    unit = first / np.linalg.norm(first, axis=1, keepdims=True)
    assert create(TEXTS, dimensions=8)[0] == pytest.approx(unit, abs=1e-5)
    with pytest.raises(openai.BadRequestError, match=f"65, but the model has only {WIDTH}"):
        create(TEXTS, dimensions=65)
    assert gateway.http.post(
        "/tokenize", json={"content": "a cat", "add_special": True}
    ).json() == {"tokens": ids[0]}


def test_llama_servers_routes_and_norms(gateway, start):
    start("bert", "--embd-normalize", "1")
    mean = embedders.bert_states(WEIGHTS, [CLS, *spelled("a cat"), SEP]).mean(0)
    scales = {None: abs(mean).sum(), -1: 1, 0: abs(mean).max() / 32760}
    scales[3] = (abs(mean) ** 3).sum() ** (1 / 3)
    for path in ("/embedding", "/embeddings", "/v1/embeddings"):
        for norm, scale in scales.items():
            body = {"content": "a cat", "embd_normalize": norm}
            (entry,) = gateway.http.post(path, json=body).json()
            assert entry["index"] == 0
            assert np.array(entry["embedding"]) * scale == pytest.approx(mean[None], abs=0.01)


def test_without_pooling_each_token_has_a_vector(gateway, start):
    start("bert", "--pooling", "none")
    entries = gateway.http.post("/embeddings", json={"input": TEXTS}).json()
    for text, entry in zip(TEXTS, entries, strict=True):
        states = embedders.bert_states(WEIGHTS, [CLS, *spelled(text), SEP])
        assert np.array(entry["embedding"]) == pytest.approx(states, abs=0.01)
    refused = gateway.http.post("/v1/embeddings", json={"input": TEXTS})
    assert (refused.status_code, "--pooling none" in refused.text) == (400, True)


def test_a_cross_encoder_scores_with_its_token_types_and_pooler(gateway, start):
    start("reranker")
    scores = [embedders.bert_score(RERANKER, "which pet", text) for text in TEXTS]
    order = np.argsort(scores)[::-1].tolist()

    def rerank(path="/v1/rerank", **body):
        return gateway.http.post(path, json={"query": "which pet"} | body).json()

    best = [
        {"index": index, "relevance_score": pytest.approx(scores[index], abs=0.005)}
        for index in order
    ]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/reranking", "/v1/reranking"):
        assert rerank(path, documents=TEXTS, top_n=99)["results"] == best
    objects = rerank(documents=[{"text": text} for text in TEXTS], top_n=1, return_documents=True)
    assert objects["results"] == [best[0] | {"document": {"text": TEXTS[order[0]]}}]
    assert objects["usage"]["total_tokens"] == sum(
        3 + len(spelled(f"which pet {t}")) for t in TEXTS
    )
    probability = pytest.approx(1 / (1 + np.exp(-max(scores))), abs=0.005)
    assert rerank(texts=TEXTS, return_text=True, raw_scores=False)[0] == (
        {"index": order[0], "score": probability, "text": TEXTS[order[0]]}
    )
    error = rerank(documents=["a", "b " * 90])["error"]["message"]
    assert f"query, `documents[1]` has 101 tokens, but the context holds {CONTEXT}" in error
    (cut,) = rerank(documents=["b " * 90], truncate=True)["results"]
    score = embedders.bert_score(RERANKER, "which pet", "b " * 85)
    assert cut["relevance_score"] == pytest.approx(score, abs=0.005)


def test_bad_requests_are_refused_with_their_cause(gateway, start, start_worker):
    chat_model = start_worker().card.name
    start()
    start("reranker")
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    pair = {"model": "reranker", "query": "a", "documents": ["b"]}
    cases = [
        (
            "/v1/embeddings",
            {"input": [*MANY[:700], "a " * 200]},
            "`input[700]` has 202 tokens",
        ),
        ("/v1/embeddings", {"input": [5] * 5000}, f"5000 tokens, but the context holds {CONTEXT}"),
        ("/v1/embeddings", {"input": "a " * 10**6}, "`input[0]` has at least"),
        ("/v1/embeddings", {"input": [[5], [9999]]}, "`input[1]` has token 9999"),
        ("/v1/embeddings", {"input": [[5], []]}, "`input[1]` has no tokens"),
        ("/v1/embeddings", {"input": ["a", 5]}, "`input[1]` must be"),
        ("/v1/embeddings", {"input": []}, "1 to 4096 entries"),
        ("/v1/embeddings", {}, "`input` is required"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ("/v1/embeddings", {"input": "a", "model": chat_model}, "it is a chat model"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "it is a reranker"),
        ("/v1/rerank", pair | {"model": "bert"}, "bert cannot rerank"),
        ("/v1/rerank", pair | {"documents": [{"text": "", "image": "x"}]}, "only text"),
        ("/v1/rerank", pair | {"query": "a " * 10**4, "documents": [""] * 4000}, "would take over"),
        ("/v1/chat/completions", chat, "bert cannot generate text: it is an embedding model"),
        ("/v1/messages", chat, "cannot generate text"),
        ("/v1/responses", {"input": "hi"}, "cannot generate text"),
        ("/completion", {"prompt": "hi"}, "cannot generate text"),
        ("/apply-template", chat, "cannot generate text"),
    ]
    for path, body, words in cases:
        response = gateway.http.post(path, json={"model": "bert"} | body)
        assert (response.status_code, words in response.text) == (400, True), response.text


def test_a_request_waits_for_a_restarting_model_and_not_another_kind(
    start_gateway, start, start_worker
):
    start_worker()
    worker, _ = start()
    gateway = start_gateway()
    body = {"model": "any name", "input": "a", "request_id": "waits"}
    assert gateway.http.post("/v1/embeddings", json=body | {"request_id": "first"}).is_success
    worker.link.close()
    wait_for(lambda: "bert" not in {each["id"] for each in gateway.get("/v1/models")["data"]})
    with ThreadPoolExecutor() as pool:
        later = pool.submit(gateway.http.post, "/v1/embeddings", json=body)
        wait_for(lambda: later.done() or gateway.http.get("/v1/requests/waits").is_success)
        start()
    assert later.result().json()["model"] == "bert"


def test_a_large_request_is_shared_by_workers_and_lets_a_small_one_pass(
    gateway, broker, start, post_later
):
    models = [start("bert", "-np", "2")[1] for _ in range(2)]
    for model in models:
        model.gate.clear()
    large = post_later(input=MANY, request_id="large")
    wait_for(lambda: gateway.state_of("large") == "running")
    small = post_later(input="small", request_id="small")
    wait_for(lambda: gateway.state_of("small") == "queued")
    assert gateway.get("/v1/requests/small")["queue_position"] <= 1
    for model in models:
        model.gate.set()
    assert vectors(small.result()) == expected(["small"])
    assert vectors(large.result()) == expected(MANY)
    assert all(model.passes for model in models)
    assert sum(len(inputs) for model in models for inputs in model.passes) == len(MANY) + 1
    wait_for(lambda: not broker.client.keys("paceline:events:choice-*"))
    assert not broker.client.keys("*:large")
    wait_for(lambda: gateway.metric("/metrics/fleet", "embedded_inputs_total") == len(MANY) + 1)


@pytest.mark.parametrize("how", ["stop", "hang up"])
def test_a_stopped_request_frees_the_worker(gateway, start, post_later, how):
    _, model = start()
    model.gate.clear()
    name = how.replace(" ", "-")
    if how == "stop":
        stopped = post_later(input=MANY, request_id=name)
        wait_for(lambda: gateway.state_of(name) == "running")
        assert gateway.http.get(f"/v1/requests/{name}/events").status_code == 409
        gateway.http.post(f"/v1/requests/{name}/stop")
    else:
        with suppress(httpx2.TimeoutException):
            body = {"input": MANY, "request_id": name}
            gateway.http.post("/v1/embeddings", json=body, timeout=httpx2.Timeout(60, read=2))
    wait_for(lambda: gateway.get(f"/v1/requests/{name}").get("cancelled", True))
    model.gate.set()
    if how == "stop":
        assert stopped.result().json()["error"]["code"] == "request_stopped"
    assert vectors(post_later(input=TEXTS).result()) == expected(TEXTS)
    assert sum(map(len, model.passes)) < len(MANY) / 10


def test_a_request_survives_its_worker(gateway, broker, folder, start, post_later, cleanup):
    first, model = start()
    model.gate.clear()
    pending = post_later(input=MANY[:300], request_id="survivor", encoding_format="base64")
    wait_for(lambda: gateway.state_of("survivor") == "running")
    second = Process("worker", "-m", folder / "bert.gguf", "-t", "1", "--redis-url", broker.url)
    cleanup.callback(second.close)
    second.wait_for_line("serves bert")
    first.link.close(has_failed=True)
    packed = [base64.b64decode(entry["embedding"]) for entry in pending.result().json()["data"]]
    assert np.frombuffer(b"".join(packed), "<f4").reshape(300, -1) == expected(MANY[:300])
    wait_for(lambda: "failovers=1" in gateway.output)


def test_a_large_request_counts_once_against_its_key(start_gateway, start, tmp_path):
    start()
    keys = tmp_path / "keys.toml"
    keys.write_text('version = 1\n[keys.team]\nkey = "secret-secret"\nmax_concurrent = 1\n')
    gateway = start_gateway("--keys", keys, key="secret-secret")
    reply = gateway.sdk.embeddings.create(model="any", input=MANY[:300])
    used = gateway.metric("/metrics/fleet", "key_tokens_total", kind="prompt")
    assert used == reply.usage.prompt_tokens == 300 * 64


def test_a_begun_request_outlasts_max_wait_and_retention(start_gateway, start, broker):
    _, model = start("bert", "-np 1 -b 2048 -ub 2048")
    gateway = start_gateway("--max-wait", "1", "--retention", "1")
    model.gate.clear()
    with ThreadPoolExecutor() as pool:
        body = {"input": [[CLS, *spelled("a " * 62), SEP]] * 48, "request_id": "long"}
        pending = pool.submit(gateway.http.post, "/v1/embeddings", json=body)
        wait_for(lambda: gateway.state_of("long") == "running")
        model.closes_at = 1  # which is all of the first job
        model.gate.set()
        wait_for(lambda: broker.client.hget("paceline:request:long", "state") == b"finished")
        broker.client.set("clock", 1, ex=3)
        wait_for(lambda: not broker.client.exists("clock"))
        status = gateway.get("/v1/requests/long")
        model.gate.set()
        assert vectors(pending.result()) == expected(["a " * 62] * 48)
    assert status["state"] in ("queued", "running")


def test_other_servers_ways_to_ask_for_a_cut(gateway, start):
    start()
    start("reranker")
    for most, kept in ((12, 10), (-1, CONTEXT - 2), (511, CONTEXT - 2)):
        body = {"input": ["a " * 200, "b"], "truncate_prompt_tokens": most}
        cut = vectors(gateway.http.post("/v1/embeddings", json=body))
        assert cut == expected(["a " * kept, "b"])
    for most, kept in ((3, 3), (4000, CONTEXT - 4)):
        body = {"query": "a", "documents": ["b " * 200], "max_tokens_per_doc": most}
        (result,) = gateway.http.post("/v2/rerank", json=body).json()["results"]
        score = embedders.bert_score(RERANKER, "a", "b " * kept)
        assert result["relevance_score"] == pytest.approx(score, abs=0.005)
