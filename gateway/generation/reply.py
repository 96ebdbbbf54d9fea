"""A queued request's reply, as its dialect reads it. Each of its choices is a job of its own."""

import dataclasses
import hashlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from prometheus_client import Histogram

from common.broker.scripts import CRASHES_WORKERS
from common.errors import RequestError
from common.protocol.card import ModelCard
from common.protocol.messages import (
    Event,
    Failed,
    Finished,
    Job,
    Progress,
    Timings,
    Tokens,
    extend_digest,
)
from gateway.generation.relay import EventBuffer, Reader, request_lost
from gateway.monitoring.metrics import GatewayMetrics
from gateway.output.parser import Piece, ReplyParser
from gateway.output.syntax import Syntax

_STATUS = {
    "worker_error": 500,
    "context_length_exceeded": 400,
    "invalid_grammar": 400,
    "invalid_image": 400,
}
_NO_TOKENS = Tokens([], "")
REWRITTEN = "Redis lost a part of this reply, and the rest does not join up with what was sent."


class ToolAlias(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a client calls a tool that the model knows as a plain function."""

    name: str
    kind: str = "function"
    namespace: str | None = None


class View(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A reply's output options. They are stored in Redis, so that any gateway can resume it."""

    form: str = "chat"  # the name of its `Formatter`
    created: int = 0
    n: int = 1  # choices for each prompt
    syntax: Syntax | None = None
    include_usage: bool = False
    has_origins: bool = False
    has_logprobs: bool = False
    has_probs: bool = False  # logprobs are sent as probabilities (`post_sampling_probs`)
    has_token_ids: bool = False
    has_event_ids: bool = False
    is_silent: bool = False  # send no text (`n_predict: 0`)
    fields: list[str] = []  # the fields to send, if not all
    tool_aliases: dict[str, ToolAlias] = {}  # by the name of the function
    fingerprint: str = ""
    prompts: list[str] = []  # their texts, if they are echoed
    has_prompt_logprobs: bool = False
    has_images: bool = False  # so the prompt's size comes from a worker


class Choice:
    """The progress of one of a reply's jobs."""

    def __init__(self, index: int, prompt_tokens: int, buffer: EventBuffer, view: View) -> None:
        self.index = index
        self.prompt_tokens = prompt_tokens
        self.is_sized = not view.has_images
        self.buffer = buffer
        self.completion_tokens = self.reasoning_tokens = 0
        self.digest = 0  # of the text so far
        self.has_new_line = False
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.ending: Finished | None = None
        self._is_echo_only = view.is_silent and bool(view.prompts)
        self._parser = ReplyParser(view.syntax) if view.syntax else None

    @property
    def finish_reason(self) -> str | None:
        reason = self.ending.reason if self.ending else None
        if reason == "stop" and self._is_echo_only:
            return "length"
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

    def has_event(self) -> bool:
        """Takes in the prompt's size, if that is next. Returns whether anything else waits."""
        while isinstance(event := self.buffer.peek(), Tokens) and event.prompt_tokens:
            self.prompt_tokens, self.is_sized = event.prompt_tokens, True
            self.buffer.take()
        return self.buffer.is_readable

    def take(self, event: Tokens | Finished) -> "Step":
        tokens = event if isinstance(event, Tokens) else _NO_TOKENS
        self.digest = extend_digest(self.digest, tokens.text)
        if event.digest not in (None, self.digest):
            raise request_lost(REWRITTEN)
        self.ending = event if isinstance(event, Finished) else None
        if self._is_echo_only and (tokens.ids or tokens.text):
            tokens = _NO_TOKENS  # the one token that prefill yields was not asked for
        self.completion_tokens += len(tokens.ids)
        self.has_new_line |= "\n" in tokens.text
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
        reader: Reader,
        # These are known only at the gateway that queued it.
        jobs: Sequence[Job] = (),
        card: ModelCard | None = None,
    ) -> None:
        self.id, self.model, self.view = request_id, model, view
        self.jobs, self.job, self.card = jobs, next(iter(jobs), None), card
        pairs = enumerate(zip(prompt_lengths, reader, strict=True))
        self.choices = [Choice(index, length, buffer, view) for index, (length, buffer) in pairs]
        self.echo: dict[str, Any] = {}  # what a dialect repeats of the request
        # Set by a dialect whose clients count only real events as signs of life.
        self.keep_alive: Callable[[], dict[str, Any]] | None = None
        self.causes: Callable[[str], str] = lambda model: ""  # why a model's workers have gone
        self.first_token_seconds: float | None = None
        self.error: RequestError | None = None
        self.failed_choice: Choice | None = None  # None if the error is this reader's alone
        self._changed = reader.changed
        self._arrived_at = 0.0
        self._histograms: tuple[Histogram, Histogram] | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self.choices[:: self.view.n])

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that no choice had to prefill."""
        cached, n = [choice.timings.cached for choice in self.choices], self.view.n
        return sum(min(cached[start : start + n]) for start in range(0, len(cached), n))

    @property
    def completion_tokens(self) -> int:
        return sum(choice.completion_tokens for choice in self.choices)

    @property
    def outcome(self) -> str:
        """How the reply ended, for logs and metrics. One that is unfinished is a disconnect."""
        if self.error:
            return "error"
        reasons = {
            choice.ending.reason if choice.ending else "disconnect" for choice in self.choices
        }
        return next(r for r in ("disconnect", "abort", "length", "stop") if r in reasons)

    @property
    def is_complete(self) -> bool:
        """Whether the last event of every choice has arrived."""
        return all(choice.buffer.has_ending for choice in self.choices)

    def call_id(self, choice: Choice, number: int) -> str:
        """Returns a tool call's id, which is the same at every gateway."""
        name = f"{self.id} {self.view.created} {choice.index} {number}"
        return f"call_{hashlib.sha256(name.encode()).hexdigest()[:24]}"

    def time_tokens(self, metrics: GatewayMetrics, arrived_at: float) -> None:
        self._arrived_at, model = arrived_at, self.model
        self._histograms = metrics.first_token.labels(model), metrics.inter_token.labels(model)

    async def steps(self) -> AsyncIterator[Step]:
        """Yields all choices' steps as they come. A failure of any raises `RequestError`."""
        unfinished = list(self.choices)
        try:
            while unfinished:
                if not (ready := [choice for choice in unfinished if choice.has_event()]):
                    self._changed.clear()
                    await self._changed.wait()
                for choice in ready:
                    step = self._take(choice, choice.buffer.take())
                    if step.is_last:
                        unfinished.remove(choice)
                    yield step
        except RequestError as error:
            # A copy, since one error may end many requests.
            self.error = dataclasses.replace(error, request_id=self.id)
            raise self.error from None

    async def wait_for_size(self) -> None:
        """Waits until the first prompt's size is known, or the reply has ended without it."""
        first = self.choices[0]
        while not (first.has_event() or first.is_sized):
            self._changed.clear()
            await self._changed.wait()

    async def raise_if_failed(self) -> None:
        """Raises the error of a reply whose first choice has failed before any output."""
        if isinstance(self.choices[0].buffer.peek(), Failed):
            await self.gather()

    async def progress(self) -> AsyncIterator[Progress]:
        """Yields the prefill progress of a reply of one choice. `steps` then gives the rest."""
        (choice,) = self.choices
        while True:
            while not choice.has_event():
                self._changed.clear()
                await self._changed.wait()
            if not (isinstance(event := choice.buffer.peek(), Tokens) and event.progress):
                return
            choice.buffer.take()
            yield event.progress

    async def gather(self) -> list[list[Step]]:
        """Waits for the end, and returns each choice's steps."""
        by_choice: list[list[Step]] = [[] for _ in self.choices]
        async for step in self.steps():
            by_choice[step.choice.index].append(step)
        return by_choice

    def _take(self, choice: Choice, event: Event) -> Step:
        if isinstance(event, Failed):
            self.failed_choice = choice
            is_unserved = event.code in ("no_worker", "worker_lost") and event != CRASHES_WORKERS
            message = event.message + (self.causes(self.model) if is_unserved else "")
            raise RequestError(message, status=_STATUS.get(event.code, 503), code=event.code)
        step = choice.take(event)
        if step.tokens.ids and self._histograms:
            now, (first_token, inter_token) = time.monotonic(), self._histograms
            if self.first_token_seconds is None:
                self.first_token_seconds = now - self._arrived_at
                first_token.observe(self.first_token_seconds)
            elif choice.last_token_at is not None:
                inter_token.observe(now - choice.last_token_at)
            choice.first_token_at, choice.last_token_at = choice.first_token_at or now, now
        return step
