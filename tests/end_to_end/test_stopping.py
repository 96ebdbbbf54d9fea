"""Stop and disconnect in every phase. Tests allow the worker's passes one by one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.requests import CHAT, Stream, chat, new_id, send_on_raw_socket
from tests.support.waiting import wait_for

# Each phase has a prompt, and how many passes come before the cancel.
PHASES = {"in prefill": (" cat" * 500, 2), "amid drafts": ("Hi", 4)}


def stop(gateway, request_id):
    return gateway.http.post(f"/v1/requests/{request_id}/stop").raise_for_status().json()


@pytest.mark.parametrize("how", ["stop", "close a stream", "close a plain request"])
@pytest.mark.parametrize("phase", PHASES)
def test_no_pass_begins_after_a_cancel_and_all_is_free(gateway, worker, phase, how):
    text, passes = PHASES[phase]
    request_id = new_id()
    worker.hold()
    body = chat(text, request_id=request_id, stream=how != "close a plain request")
    with send_on_raw_socket(gateway, body) as connection:
        worker.allow(passes)
        worker.wait_until_held()
        assert worker.target.used_cells > 0
        assert (worker.draft.used_cells > 0) == (phase == "amid drafts")
        stop(gateway, request_id) if how == "stop" else connection.close()
        worker.wait_for_cancel(request_id)
        worker.release()
        wait_for(lambda: gateway.state_of(request_id) == "finished")

    assert gateway.get(f"/v1/requests/{request_id}")["outcome"] == "abort"
    assert len(worker.target.passes) == passes + 1  # the one that was under way
    for cache in (worker.parts.target, worker.parts.draft):
        assert cache.pool.free_cells == cache.pool.model.cells
    assert gateway.busy_slots() == []


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_at_any_early_moment_leaves_nothing_open(gateway, worker, stream):
    worker.hold()
    blockers = [Stream(gateway, chat()) for _ in range(4)]  # so that the others stay queued
    ids = [new_id() for _ in range(80)]
    for number, request_id in enumerate(ids):
        with send_on_raw_socket(gateway, chat(request_id=request_id, stream=stream)):
            time.sleep(number * 50e-6)  # a sweep over reserving, tokenizing and queueing
        gateway.http.get("/livez")
    wait_for(lambda: {gateway.state_of(request_id) for request_id in ids} <= {None, "finished"})
    assert not any(gateway.get(f"/v1/requests/{each.id}")["cancelled"] for each in blockers)
    for each in blockers:  # else the next test's worker would take them over
        stop(gateway, each.id)


def test_a_plain_request_that_leaves_the_queue_is_never_evaluated(gateway, start_worker):
    worker = start_worker(slots=1)
    worker.hold()
    first, request_id = Stream(gateway, chat(max_tokens=1)), new_id()
    with send_on_raw_socket(gateway, chat(request_id=request_id)):
        wait_for(lambda: gateway.state_of(request_id) == "queued")
    wait_for(lambda: gateway.state_of(request_id) == "finished")
    worker.release()
    first.finish()
    assert Stream(gateway, chat(max_tokens=1)).finish().finish_reason == "length"
    assert sum(span.outputs > 0 for spans in worker.target.passes for span in spans) == 2


def test_a_stopped_stream_ends_cleanly_and_stopping_again_is_harmless(gateway, worker):
    worker.hold()
    stream = Stream(gateway, chat(stream_options={"include_usage": True}))
    worker.allow(3)
    worker.wait_until_held()
    assert stop(gateway, stream.id)["cancelled"]
    worker.wait_for_cancel(stream.id)
    worker.release()
    assert (stream.finish().finish_reason, stream.is_done) == ("abort", True)
    assert gateway.busy_slots() == []
    assert stream.chunks[-1]["usage"]["completion_tokens"] == 1 + 3 * 4
    assert stop(gateway, stream.id)["outcome"] == "abort"


def test_a_chosen_id_stops_a_plain_request_which_returns_its_text_so_far(gateway, worker):
    worker.say("One two three four five six seven eight nine ten.")
    worker.hold()
    body = chat(request_id=new_id())
    with ThreadPoolExecutor() as pool:
        response = pool.submit(gateway.http.post, CHAT, json=body)
        worker.allow()
        worker.wait_until_held()
        stop(gateway, body["request_id"])
        worker.wait_for_cancel(body["request_id"])
        worker.release()
        (choice,) = response.result().json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "One two three four five",
        "abort",
    )


@pytest.mark.parametrize("how", ["stop", "disconnect"])
@pytest.mark.parametrize("slots", [1, 2], ids=["B waits behind A", "A and B share a batch"])
def test_dropping_one_request_leaves_the_other_alone(gateway, start_worker, slots, how):
    worker = start_worker(slots=slots)
    alone = Stream(gateway, chat(max_tokens=40)).finish().text
    (zebra,) = worker.vocabulary.tokenize(" zebra", parse_control=False)
    worker.hold()
    a, b = Stream(gateway, chat(max_tokens=40)), Stream(gateway, chat("A zebra"))
    wait_for(lambda: gateway.state_of(b.id) == ("queued" if slots == 1 else "running"))
    worker.allow(6)
    stop(gateway, b.id) if how == "stop" else b.response.close()
    wait_for(lambda: gateway.get(f"/v1/requests/{b.id}")["cancelled"])
    worker.release()

    assert a.finish().text == alone
    wait_for(lambda: gateway.get(f"/v1/requests/{b.id}")["outcome"] == "abort")
    was_prefilled = any(zebra in span.tokens for spans in worker.target.passes for span in spans)
    assert was_prefilled == (slots == 2)


def test_a_freed_slot_goes_to_the_next_in_the_queue(gateway, start_worker):
    worker = start_worker(slots=1)
    worker.hold()
    first, second = Stream(gateway, chat()), Stream(gateway, chat(max_tokens=3))
    worker.wait_until_held()
    stop(gateway, first.id)
    worker.release()
    assert (first.finish().finish_reason, second.finish().finish_reason) == ("abort", "length")


def test_idle_parts_block_and_do_not_poll(broker, gateway, worker, monkeypatch):
    """`benchmarks/idle_cpu.py` measures the CPU. This counts the work over three heartbeats."""
    Stream(gateway, chat(max_tokens=2)).finish()
    turns, beats = [], []
    take, heartbeat = worker.link.inbox.take, worker.broker.heartbeat
    monkeypatch.setattr(worker.link.inbox, "take", lambda **o: turns.append(1) or take(**o))
    monkeypatch.setattr(worker.broker, "heartbeat", lambda *a: beats.append(1) or heartbeat(*a))
    broker.client.config_resetstat()
    wait_for(lambda: len(beats) >= 3)
    assert len(turns) <= 1
    assert broker.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 20
