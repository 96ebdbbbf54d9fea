"""A request that never finishes arriving is dropped, and no honest client is."""

import json
import select
import socket
from contextlib import suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from tests.support.processes import Server
from tests.support.requests import CHAT, Stream, chat
from tests.support.waiting import DEADLINE_SECONDS, wait_for

LIVEZ = b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def gateway(broker):
    server = Server("gateway", "--redis-url", broker.url, "--read-timeout", "1")
    yield server
    server.close()


@pytest.fixture
def connect(gateway, cleanup):
    def connect(data=b""):
        url = urlsplit(gateway.url)
        connection = socket.create_connection((url.hostname, url.port), DEADLINE_SECONDS)
        cleanup.enter_context(connection).sendall(data)
        return connection

    return connect


def head(length, path=CHAT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read()).get("error", {}).get("code")


def has_spoken(connection):
    return bool(select.select([connection], [], [], 0)[0])


def is_closed(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_unfinished_headers_and_bodies_get_a_408(connect):
    silent, used = connect(), connect(LIVEZ)
    assert answer(used) == (200, None)
    used.sendall(LIVEZ[:20])
    chunked = head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"1\r\n{\r\n"
    starts = (LIVEZ[:-2], head(9), head(2**23) + b" " * 2**22, chunked)
    for connection in (used, *map(connect, starts)):
        assert answer(connection) == (408, "request_timeout")
        assert is_closed(connection)
    assert is_closed(silent)


def test_a_trickle_does_not_keep_a_connection(connect):
    refused, idle = connect(head(2**20, "/nowhere")), connect(LIVEZ)
    assert [answer(refused)[0], answer(idle)[0]] == [404, 200]
    trickles = {connect(LIVEZ[:-4]): b"x", connect(head(2**20)): b" ", refused: b" ", idle: b"\r\n"}

    def drip():
        for connection, data in trickles.items():
            with suppress(ConnectionError):
                connection.sendall(data)
        return all(map(has_spoken, trickles))

    wait_for(drip)


def test_endless_headers_get_a_431(connect):
    assert answer(connect(LIVEZ[:-4] + b"x" * 2**16)) == (431, "headers_too_large")


def test_a_slow_upload_a_long_stream_and_a_kept_connection_outlast_the_timeout(
    gateway, worker, connect
):
    worker.hold()
    stream, kept = Stream(gateway, chat(max_tokens=2)), connect(LIVEZ)
    assert answer(kept) == (200, None)
    body = json.dumps(chat(max_tokens=1)).encode().ljust(2**21)
    upload, pieces = connect(head(len(body))), (body[n : n + 1024] for n in range(0, 2**21, 1024))
    for _ in range(2):
        clock = connect()  # the gateway closes it after one timeout
        wait_for(lambda clock=clock: upload.sendall(next(pieces)) or has_spoken(clock))
    kept.sendall(LIVEZ)
    assert answer(kept) == (200, None)
    upload.sendall(b"".join(pieces))
    worker.release()
    assert answer(upload) == (200, None)
    assert stream.finish().finish_reason == "length"


def test_a_few_pipelined_requests_are_answered_and_a_flood_is_not(connect):
    def count_answers(requests):
        last = LIVEZ.replace(b"Host", b"Connection: close\r\nHost")
        with connect(LIVEZ * (requests - 1) + last).makefile("rb") as received:
            return received.read().count(b"HTTP/1.1 200")

    assert [count_answers(64), count_answers(200)] == [64, 0]
