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
        self.prompt_tokens = len(job.prompt)
        self.completion_tokens = 0
        self.outcome: str | None = None
        self.has_ended_in_redis = False
        self._mailbox = mailbox
        self._metrics = metrics
        self._last_token_at = arrived_at

    async def events(self) -> AsyncIterator[str | Finished]:
        """The pieces of text, and then the ending. A failure is raised as a `RequestError`."""
        try:
            while isinstance(event := await self._mailbox.next(), Tokens):
                if event.ids:
                    self._count(event)
                if event.text:
                    yield event.text
            self.has_ended_in_redis = True
            if isinstance(event, Failed):
                status = _STATUS.get(event.code, 503)
                raise RequestError(event.message, status=status, code=event.code)
        except RequestError:
            self.outcome = "error"
            raise
        self.outcome = event.reason
        yield event

    def _count(self, event: Tokens) -> None:
        now = time.monotonic()
        metrics = self._metrics
        histogram = metrics.inter_token if self.completion_tokens else metrics.first_token
        histogram.labels(self.model).observe(now - self._last_token_at)
        self._last_token_at = now
        self.completion_tokens += len(event.ids)
