"""One log line for each request that ends or is refused, and for each resume.

The values travel as the record's `fields`, for the formatter to write as text or JSON. An error's
message is left out, since it can quote the prompt.
"""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec

from common.errors import RequestError
from gateway.auth.keys import Caller
from gateway.generation.reply import Reply
from gateway.request import ChatPrompt, Prompt, RawPrompt

_LONGEST_PATH = 200

log = logging.getLogger(__name__)


def log_reply(
    kind: str, reply: Reply, caller: Caller, seconds: float, prompts: Sequence[Prompt] = ()
) -> None:
    fields: dict[str, Any] = {
        "id": reply.id,
        "model": reply.model,
        "outcome": reply.outcome,
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
    }
    durations = {"first_token_ms": reply.first_token_seconds, "total_ms": seconds}
    if reply.error:
        fields["error"] = reply.error.code
    elif reply.choices[0].ending:
        all_timings = [choice.timings for choice in reply.choices]
        fields["cached_tokens"] = reply.cached_tokens
        fields["draft_n"] = sum(timings.proposed for timings in all_timings)
        fields["draft_n_accepted"] = sum(timings.accepted for timings in all_timings)
        durations = {
            "queue_ms": all_timings[0].queue_seconds,
            "prompt_ms": all_timings[0].prompt_seconds,
            "decode_ms": all_timings[0].decode_seconds,
        } | durations
    fields |= {name: round(1000 * time, 1) for name, time in durations.items() if time is not None}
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
