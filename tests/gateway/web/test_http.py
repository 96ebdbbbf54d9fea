"""What an event stream hands to the server, byte for byte."""

import asyncio

import pytest

from gateway.web.http import WhileConnected, event_stream

FRAME = b"data: 1\n\n"


class Connection:
    """The server's side of one request."""

    def __init__(self):
        self.messages = []
        self.is_gone = asyncio.Event()

    @property
    def bodies(self):
        return [message["body"] for message in self.messages[1:]]

    def serve(self, frames, *options):
        async def receive():
            await self.is_gone.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            self.messages.append(message)

        response = WhileConnected(
            lambda respond: respond(event_stream(frames, {"X-Request-Id": "r"}, *options))
        )
        asyncio.run(response({"type": "http", "method": "POST"}, receive, send))
        return self


async def frame_after(turns):
    for _ in range(turns):
        await asyncio.sleep(0)
    yield FRAME


def test_a_stream_has_exactly_these_headers_and_an_interval_of_0_sends_no_keep_alive():
    connection = Connection().serve(frame_after(20), 0)
    assert connection.messages[0]["headers"] == [
        (b"x-request-id", b"r"),
        (b"cache-control", b"no-store"),
        (b"x-accel-buffering", b"no"),
        (b"content-type", b"text/event-stream; charset=utf-8"),
    ]
    assert connection.bodies == [FRAME, b""]


@pytest.mark.parametrize(("options", "expected"), [([], b":\n\n"), ([b":\n"], b":\n")])
def test_a_keep_alive_is_a_bare_comment(options, expected):
    connection = Connection()

    async def frames():
        while not connection.bodies:
            await asyncio.sleep(0)
        yield FRAME

    assert set(connection.serve(frames(), 0.001, *options).bodies) == {expected, FRAME, b""}


@pytest.mark.parametrize("turns", range(8))
def test_no_keep_alive_follows_the_last_event(turns):
    assert Connection().serve(frame_after(turns), 1e-9).bodies[-2:] == [FRAME, b""]


def test_a_disconnect_ends_a_quiet_stream():
    connection, ended = Connection(), []

    async def frames():
        try:
            yield FRAME
            connection.is_gone.set()
            await asyncio.Future()
        finally:
            ended.append(True)

    assert (connection.serve(frames(), 0).bodies, ended) == ([FRAME], [True])
