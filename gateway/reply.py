"""A queued request's reply, as its dialect reads it."""

import time
from collections.abc import AsyncIterator

import msgspec
from prometheus_client import Histogram

from common.errors import RequestError
from common.messages import Failed, Finished, Tokens, extend_digest
from gateway.metrics import GatewayMetrics
from gateway.relay import Mailbox, request_lost

_STATUS = {"worker_error": 500, "context_length_exceeded": 400}
REWRITTEN = "Redis lost a part of this reply, and the rest does not join up with what was sent."


class View(msgspec.Struct, frozen=True, kw_only=True):
    """How a reply is shown. It is stored with the request, so any gateway shows it alike."""

    form: str = "chat"
    created: int = 0
    include_usage: bool = False
    has_origins: bool = False
    has_event_ids: bool = False


class Reply:
    def __init__(
        self, request_id: str, model: str, view: View, prompt_tokens: int, mailbox: Mailbox
    ) -> None:
        self.id = request_id
        self.model = model
        self.view = view
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0
        self.digest = 0  # of the text so far
        self.first_token_seconds: float | None = None
        self.ending: Finished | RequestError | None = None
        self.is_final = False  # the ending is the request's own, and not this reader's alone
        self._mailbox = mailbox
        self._last_token_at = 0.0
        self._histograms: tuple[Histogram, Histogram] | None = None

    @property
    def outcome(self) -> str:
        """Once nobody reads the reply any more."""
        if self.ending is None:
            return "disconnect"
        return self.ending.reason if isinstance(self.ending, Finished) else "error"

    @property
    def is_complete(self) -> bool:
        """Whether all of it is at hand."""
        return self._mailbox.has_ending

    def time_tokens(self, metrics: GatewayMetrics, arrived_at: float) -> None:
        self._last_token_at, model = arrived_at, self.model
        self._histograms = metrics.first_token.labels(model), metrics.inter_token.labels(model)

    async def events(self) -> AsyncIterator[Tokens | Finished]:
        """What each step added, and then the ending. A failure is raised as a `RequestError`."""
        try:
            while isinstance(event := await self._mailbox.next(), Tokens):
                self._check(extend_digest(self.digest, event.text), event.digest)
                if event.ids:
                    self._count(event)
                if event.text or event.origins:
                    yield event
            if isinstance(event, Failed):
                self.is_final = True
                status = _STATUS.get(event.code, 503)
                raise RequestError(event.message, status=status, code=event.code)
            self._check(self.digest, event.digest)
        except RequestError as error:
            # A copy, since one error may end many requests.
            self.ending = RequestError(
                error.message, status=error.status, code=error.code, request_id=self.id
            )
            raise self.ending from None
        self.ending, self.is_final = event, True
        yield event

    def _check(self, ours: int, workers: int | None) -> None:
        if workers not in (None, ours):
            raise request_lost(REWRITTEN)
        self.digest = ours

    def _count(self, event: Tokens) -> None:
        self.completion_tokens += len(event.ids)
        if self._histograms is None:
            return
        now, (first_token, inter_token) = time.monotonic(), self._histograms
        seconds, self._last_token_at = now - self._last_token_at, now
        if self.first_token_seconds is None:
            self.first_token_seconds = seconds
            first_token.observe(seconds)
        else:
            inter_token.observe(seconds)
