"""A queued request's reply, as its dialect reads it. Each of its choices is a job of its own."""

import hashlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
from prometheus_client import Histogram

from common.errors import RequestError
from common.protocol.messages import Event, Failed, Finished, Job, Timings, Tokens, extend_digest
from gateway.generation.relay import Mailbox, request_lost
from gateway.monitoring.metrics import GatewayMetrics
from gateway.output.parser import Piece, ReplyParser
from gateway.output.syntax import Syntax

_STATUS = {"worker_error": 500, "context_length_exceeded": 400, "invalid_grammar": 400}
_NOTHING = Tokens([], "")
REWRITTEN = "Redis lost a part of this reply, and the rest does not join up with what was sent."


class View(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a reply is shown. It is stored with the request, so any gateway shows it alike."""

    form: str = "chat"
    created: int = 0
    n: int = 1  # choices for each prompt
    syntax: Syntax | None = None
    include_usage: bool = False
    has_origins: bool = False
    has_logprobs: bool = False
    has_token_ids: bool = False
    has_event_ids: bool = False
    is_silent: bool = False  # its text is not shown
    fields: list[str] = []  # those to show, if not all


class Choice:
    def __init__(self, index: int, prompt_tokens: int, mailbox: Mailbox, view: View) -> None:
        self.index = index
        self.prompt_tokens = prompt_tokens
        self.mailbox = mailbox
        self.completion_tokens = self.reasoning_tokens = 0
        self.digest = 0  # of the text so far
        self.last_token_at: float | None = None
        self.ending: Finished | None = None
        self._parser = ReplyParser(view.syntax) if view.syntax else None

    @property
    def finish_reason(self) -> str | None:
        reason = self.ending.reason if self.ending else None
        has_called = self._parser and self._parser.calls and not self.is_in_call
        return "tool_calls" if reason == "stop" and has_called else reason

    @property
    def is_in_call(self) -> bool:
        return bool(self._parser and self._parser.is_in_call)

    @property
    def stop_string(self) -> str | None:
        return self.ending.stop if self.ending else None

    @property
    def timings(self) -> Timings:
        return self.ending.timings if self.ending else Timings()

    def take(self, event: Tokens | Finished) -> "Step":
        tokens = event if isinstance(event, Tokens) else _NOTHING
        self.digest = extend_digest(self.digest, tokens.text)
        if event.digest not in (None, self.digest):
            raise request_lost(REWRITTEN)
        self.ending = event if isinstance(event, Finished) else None
        self.completion_tokens += len(tokens.ids)
        if self._parser:
            pieces = self._parser.add(tokens.text, is_last=self.ending is not None)
            self.reasoning_tokens += len(tokens.ids) * any(p.kind == "reasoning" for p in pieces)
        else:
            pieces = [Piece("content", tokens.text)] if tokens.text else []
        return Step(self, pieces, tokens, self.ending is not None)


class Step(NamedTuple):
    """What one of a worker's steps added to a choice, or that choice's end."""

    choice: Choice
    pieces: list[Piece]
    tokens: Tokens
    is_last: bool


class Reply:
    def __init__(
        self,
        request_id: str,
        model: str,
        view: View,
        prompt_lengths: Sequence[int],
        mailboxes: Sequence[Mailbox],
    ) -> None:
        self.id = request_id
        self.model = model
        self.view = view
        pairs = enumerate(zip(prompt_lengths, mailboxes, strict=True))
        self.choices = [Choice(index, length, box, view) for index, (length, box) in pairs]
        # The one that the latest step or error was of. After the last step, it is the first again.
        self.current = self.choices[0]
        self.job: Job | None = None  # of the first choice, at the gateway that queued it
        self.echo: dict[str, Any] = {}  # what a dialect repeats of the request
        self.first_token_seconds: float | None = None
        self.error: RequestError | None = None
        self.is_final = False  # the error is the request's own, and not this reader's alone
        self._arrived_at = 0.0
        self._histograms: tuple[Histogram, Histogram] | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self.choices[:: self.view.n])

    @property
    def cached_tokens(self) -> int:
        """Of each prompt, what none of its choices had to read."""
        cached, n = [choice.timings.cached for choice in self.choices], self.view.n
        return sum(min(cached[start : start + n]) for start in range(0, len(cached), n))

    @property
    def completion_tokens(self) -> int:
        return sum(choice.completion_tokens for choice in self.choices)

    @property
    def outcome(self) -> str:
        """Once nobody reads the reply any more."""
        if self.error:
            return "error"
        reasons = {
            choice.ending.reason if choice.ending else "disconnect" for choice in self.choices
        }
        return next(r for r in ("disconnect", "abort", "length", "stop") if r in reasons)

    @property
    def is_complete(self) -> bool:
        """Whether all of it is at hand."""
        return all(choice.mailbox.has_ending for choice in self.choices)

    def call_id(self, choice: Choice, number: int) -> str:
        """The same at every gateway."""
        name = f"{self.id} {self.view.created} {choice.index} {number}"
        return f"call_{hashlib.sha256(name.encode()).hexdigest()[:24]}"

    def time_tokens(self, metrics: GatewayMetrics, arrived_at: float) -> None:
        self._arrived_at, model = arrived_at, self.model
        self._histograms = metrics.first_token.labels(model), metrics.inter_token.labels(model)

    async def steps(self) -> AsyncIterator[Step]:
        """Of all choices, as they come. A failure of any is raised as a `RequestError`."""
        unfinished, changed = list(self.choices), self.choices[0].mailbox.changed
        try:
            while unfinished:
                if not (ready := [choice for choice in unfinished if choice.mailbox.has_news]):
                    changed.clear()
                    await changed.wait()
                for choice in ready:
                    self.current = choice
                    step = self._take(choice, choice.mailbox.take())
                    if step.is_last:
                        unfinished.remove(choice)
                    yield step
        except RequestError as error:
            # A copy, since one error may end many requests.
            self.error = RequestError(
                error.message, status=error.status, code=error.code, request_id=self.id
            )
            raise self.error from None
        self.current = self.choices[0]

    async def gather(self) -> list[list[Step]]:
        """All steps, by choice."""
        by_choice: list[list[Step]] = [[] for _ in self.choices]
        async for step in self.steps():
            by_choice[step.choice.index].append(step)
        return by_choice

    def _take(self, choice: Choice, event: Event) -> Step:
        if isinstance(event, Failed):
            self.is_final = True
            raise RequestError(event.message, status=_STATUS.get(event.code, 503), code=event.code)
        step = choice.take(event)
        if step.tokens.ids and self._histograms:
            now, (first_token, inter_token) = time.monotonic(), self._histograms
            if self.first_token_seconds is None:
                self.first_token_seconds = now - self._arrived_at
                first_token.observe(self.first_token_seconds)
            elif choice.last_token_at is not None:
                inter_token.observe(now - choice.last_token_at)
            choice.last_token_at = now
        return step
