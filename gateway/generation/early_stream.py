"""Opens a request's stream while its model is still loading, so that its client is not left in
silence. The status has then been sent, so a later refusal becomes the stream's last event."""

import asyncio
from collections.abc import AsyncIterator

from common.errors import RequestError
from gateway.generation.relay import Reader
from gateway.generation.reply import Reply, View
from gateway.generation.streams import Formatter, idle_frame, plain_frames, refusal_frames


class EarlyStream:
    def __init__(self, request_id: str, model: str, view: View, formatter: Formatter) -> None:
        self._empty_reply = Reply(request_id, model, view, [], Reader(""))
        self._formatter = formatter
        self._outcome = asyncio.Future[Reply | RequestError]()

    def settle(self, outcome: Reply | RequestError) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def idle_frame(self) -> bytes | None:
        reply = self._outcome.result() if self._outcome.done() else None
        return idle_frame(reply, self._formatter) if isinstance(reply, Reply) else None

    async def frames(self) -> AsyncIterator[bytes]:
        outcome = await asyncio.shield(self._outcome)
        if isinstance(outcome, RequestError):
            yield refusal_frames(self._empty_reply, outcome, self._formatter)
            return
        async for frame in plain_frames(outcome, self._formatter):
            yield frame
