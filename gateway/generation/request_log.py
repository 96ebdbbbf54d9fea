"""One log line for each request that ends or is refused, and for each resume.

The values travel as the record's `fields`, for the formatter to write as text or JSON. An error's
message is left out, since it can quote the prompt.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import anyio
import msgspec
from redis import RedisError

from common.broker.gateway_side import GatewayBroker, StoredRequest
from common.errors import RequestError
from gateway.auth.keys import Caller
from gateway.generation.reply import Choice, Reply
from gateway.request import ChatPrompt, Prompt, RawPrompt

_LONGEST_PATH = 200

log = logging.getLogger(__name__)


@dataclass
class RequestLog:
    """Logs a request when its block ends. If it failed over or was cut short, its record in Redis
    tells which workers had it, and for how long."""

    _broker: GatewayBroker
    _request_id: str
    _caller: Caller
    _prompts: Sequence[Prompt]
    _arrived_at: float = field(default_factory=time.monotonic)
    _prepare_seconds: float = 0.0
    _reply: Reply | None = None

    def queued(self, reply: Reply) -> None:
        self._reply, self._prepare_seconds = reply, time.monotonic() - self._arrived_at

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        reply, seconds = self._reply, time.monotonic() - self._arrived_at
        if reply:
            fields = _fields_of(reply, seconds)
            if (choice := _disturbed_choice(reply)) and (record := await self._record_of(choice)):
                fields |= self._history(record, choice, seconds)
        elif isinstance(error, anyio.get_cancelled_exc_class()):
            fields = {"id": self._request_id, "outcome": "disconnect", "phase": "prepare"}
            fields |= _in_milliseconds(total=seconds)
        else:
            return  # it was refused, which has a line of its own
        _write("request", fields, self._caller, self._prompts)

    async def _record_of(self, choice: Choice) -> StoredRequest | None:
        if not self._broker.down_since:
            with anyio.CancelScope(shield=True), suppress(RedisError):
                return await self._broker.status(choice.buffer.request_id)
        return None

    def _history(self, record: StoredRequest, choice: Choice, seconds: float) -> dict[str, Any]:
        """Returns a choice's workers, the phase in which it ended, and each phase's time."""
        queued_at, claimed_at = record.queued_at or 0.0, record.claimed_at or 0.0
        earlier_workers = record.earlier_workers.split()
        is_claimed = claimed_at >= queued_at if claimed_at else not earlier_workers
        worker = record.worker if is_claimed else None
        earlier = queued_at - (record.first_queued_at or queued_at)
        times = {"prepare": self._prepare_seconds, "earlier": earlier or None}
        left = seconds - self._prepare_seconds - earlier
        if not record.queued_at:
            phase, times = "prepare", {"prepare": seconds}
        elif not worker:
            phase, times["queue"] = "queue", left
        else:
            phase = "decode" if record.completion_tokens > record.tokens_at_claim else "prompt"
            if claimed_at and not choice.ending:  # otherwise the worker has sent its own times
                times["queue"] = claimed_at - queued_at
                left -= claimed_at - queued_at
                first_token_at = choice.first_token_at or self._arrived_at + seconds
                decode = self._arrived_at + seconds - first_token_at
                # After a failover, the first token may be an earlier worker's.
                times |= (
                    {"prompt": left - decode, "decode": decode} if decode < left else {phase: left}
                )
        fields = {
            "phase": phase if choice.finish_reason in (None, "abort") else None,
            "worker": worker,
            "failovers": record.failovers,
            "earlier_workers": earlier_workers or None,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return given | _in_milliseconds(**times)


def _disturbed_choice(reply: Reply) -> Choice | None:
    """Returns a choice that failed, was cut short, or failed over."""
    disturbed = (
        each
        for each in reply.choices
        if each.finish_reason in (None, "abort") or each.timings.failovers or each.timings.inherited
    )
    return reply.failed_choice or next(disturbed, None)


def log_resume(reply: Reply, caller: Caller, seconds: float) -> None:
    _write("resume", _fields_of(reply, seconds), caller, ())


def _fields_of(reply: Reply, seconds: float) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "id": reply.id,
        "model": reply.model,
        "outcome": reply.outcome,
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
    }
    if reply.error:
        fields["error"] = reply.error.code
    elif reply.choices[0].ending:
        all_timings = [choice.timings for choice in reply.choices]
        fields["cached_tokens"] = reply.cached_tokens
        fields["draft_n"] = sum(timings.proposed for timings in all_timings)
        fields["draft_n_accepted"] = sum(timings.accepted for timings in all_timings)
        first = all_timings[0]
        fields |= _in_milliseconds(
            queue=first.queue_seconds, prompt=first.prompt_seconds, decode=first.decode_seconds
        )
    return fields | _in_milliseconds(first_token=reply.first_token_seconds, total=seconds)


def _in_milliseconds(**seconds: float | None) -> dict[str, float]:
    return {
        f"{name}_ms": round(1000 * max(s, 0), 1) for name, s in seconds.items() if s is not None
    }


def _write(kind: str, fields: dict[str, Any], caller: Caller, prompts: Sequence[Prompt]) -> None:
    if caller.name:
        fields["key"] = caller.name
    if shown := list(map(_shown, prompts)):
        fields["prompt"] = shown if shown[1:] else shown[0]
    log.info(kind, extra={"fields": fields})


def _shown(prompt: Prompt) -> Any:
    if isinstance(prompt, ChatPrompt):
        return prompt.messages
    return prompt.text if isinstance(prompt, RawPrompt) else msgspec.to_builtins(prompt)


def log_refusal(path: str, error: RequestError) -> None:
    fields = {"path": path[:_LONGEST_PATH], "status": error.status, "error": error.code}
    log.info("refused", extra={"fields": fields | ({"param": error.param} if error.param else {})})
