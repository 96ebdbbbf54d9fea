"""What health, `status` and the metrics say of sick workers and of mixed weights."""

from common.broker.worker_side import record_fault
from common.protocol.messages import Weights, WorkerFault
from tests.support.processes import run_paceline
from tests.support.requests import CHAT, Stream, chat, refusal
from tests.support.waiting import wait_for

CAUSE = 'its "logits" are [bold]NaN'


def status(gateway):
    return run_paceline("status", gateway.url, COLUMNS="200").stdout


def test_a_sick_worker_is_named_wherever_its_model_is_missed(broker, gateway, start_worker):
    for name in ("w1", "w2"):
        record_fault(broker.client, WorkerFault(name, "chat", CAUSE))
    for response in (gateway.http.get("/health"), gateway.http.post(CHAT, json=chat())):
        assert refusal(response) == (503, "no_worker")
        assert f"A worker of chat failed: {CAUSE}." in response.json()["error"]["message"]
    assert f"w1 and 1 more are sick: {CAUSE}" in status(gateway)
    assert gateway.metric("/metrics/fleet", "sick_workers", model="chat") == 2
    assert gateway.metric("/metrics/fleet", "worker_fault", worker="w1", cause=CAUSE) == 1

    start_worker()  # of another model, which must not answer in its place
    assert gateway.http.get("/health").status_code == 200
    assert CAUSE in gateway.http.post(CHAT, json=chat(model="chat")).json()["error"]["message"]


def test_an_open_request_learns_why_its_last_worker_left(broker, gateway, start_worker):
    worker = start_worker(name="last")
    worker.hold()
    stream = Stream(gateway, chat(model="last"))
    record_fault(broker.client, WorkerFault(worker.name, "last", CAUSE))
    gateway.http.get("/health")
    worker.link.close()
    assert CAUSE in stream.finish().error["message"]


def test_status_shows_weights_and_warns_when_one_name_has_several(gateway, start_worker):
    def start(files, digest):
        worker = start_worker(lease=1.0)
        worker.broker.weights = Weights(files, "model", digest)
        wait_for(lambda: gateway.metric("/metrics/fleet", "worker_weights", worker=worker.name))
        return worker.name

    start_worker()  # as of a release that publishes no weights
    same = sorted([start("q8.gguf", "aaaa"), start("q8.gguf", "aaaa")])
    report = status(gateway)
    assert f"weights q8.gguf (aaaa): {', '.join(same)}" in report
    assert "different weights" not in report
    odd = start("q4.gguf", "bbbb")
    report = status(gateway)
    assert f"weights q4.gguf (bbbb): {odd}" in report
    assert "the workers of scripted run different weights" in report
    assert gateway.metric("/metrics/fleet", "distinct_weights", model="scripted") == 2
