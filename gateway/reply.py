"""A queued request's reply, as its dialect reads it."""

import time
from collections.abc import AsyncIterator

from common.errors import RequestError
from common.messages import Failed, Finished, Job, Tokens
from gateway.metrics import GatewayMetrics
from gateway.relay import Mailbox

_STATUS = {"worker_error": 500, "context_length_exceeded": 400}


class Reply:
    def __init__(
        self, job: Job, model: str, mailbox: Mailbox, metrics: GatewayMetrics, arrived_at: float
    ) -> None:
        self.id = job.id
        self.model = model
        self.created = int(time.time())
        self.has_origins = job.token_origins
        self.prompt_tokens = len(job.prompt)
        self.completion_tokens = 0
        self.first_token_seconds: float | None = None
        self.ending: Finished | RequestError | None = None
        self.has_ended_in_redis = False
        self._mailbox = mailbox
        self._metrics = metrics
        self._last_token_at = arrived_at

    @property
    def outcome(self) -> str:
        """Once nobody reads the reply any more."""
        if self.ending is None:
            return "disconnect"
        return self.ending.reason if isinstance(self.ending, Finished) else "error"

    async def events(self) -> AsyncIterator[Tokens | Finished]:
        """What each step added, and then the ending. A failure is raised as a `RequestError`."""
        try:
            while isinstance(event := await self._mailbox.next(), Tokens):
                if event.ids:
                    self._count(event)
                if event.text or event.origins:
                    yield event
            self.has_ended_in_redis = True
            if isinstance(event, Failed):
                status = _STATUS.get(event.code, 503)
                raise RequestError(event.message, status=status, code=event.code)
        except RequestError as error:
            # A copy, since one error may end many requests.
            self.ending = RequestError(
                error.message, status=error.status, code=error.code, request_id=self.id
            )
            raise self.ending from None
        self.ending = event
        yield event

    def _count(self, event: Tokens) -> None:
        now = time.monotonic()
        seconds, self._last_token_at = now - self._last_token_at, now
        if self.first_token_seconds is None:
            self.first_token_seconds = seconds
            self._metrics.first_token.labels(self.model).observe(seconds)
        else:
            self._metrics.inter_token.labels(self.model).observe(seconds)
        self.completion_tokens += len(event.ids)
