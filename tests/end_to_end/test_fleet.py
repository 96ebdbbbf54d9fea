"""Several workers and gateways on one Redis."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.requests import Stream, chat


def test_two_workers_behind_two_gateways_serve_one_queue(gateway, start_worker, start_gateway):
    gateways = [gateway, start_gateway()]
    workers = [start_worker(slots=1), start_worker(slots=1)]
    alone = [Stream(gateway, chat(f"Q{n}", max_tokens=30)).finish().text for n in range(4)]
    for worker in workers:
        worker.hold()
    streams = [Stream(gateways[n % 2], chat(f"Q{n}", max_tokens=30)) for n in range(4)]
    for worker in workers:
        worker.wait_until_held()
    records = [gateway.get(f"/v1/requests/{stream.id}") for stream in streams]
    assert {record["worker"] for record in records[:2]} == {worker.name for worker in workers}
    assert [record["queue_position"] for record in records[2:]] == [1, 2]

    gateways[1].http.post(f"/v1/requests/{streams[0].id}/stop")  # it came in at the other gateway
    next(w for w in workers if w.name == records[0]["worker"]).wait_for_cancel(streams[0].id)
    for worker in workers:
        worker.release()
    assert streams[0].finish().finish_reason == "abort"
    assert [stream.finish().text for stream in streams[1:]] == alone[1:]


def test_many_requests_at_once_each_get_their_own_text(gateway, start_worker):
    start_worker(), start_worker()
    bodies = [chat(f"Q{n % 5}", max_tokens=6) for n in range(150)]
    alone = [Stream(gateway, body).finish().text for body in bodies[:5]]
    with ThreadPoolExecutor(75) as pool:
        assert list(pool.map(lambda b: Stream(gateway, b).finish().text, bodies)) == alone * 30
