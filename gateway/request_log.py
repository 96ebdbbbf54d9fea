"""One log line for each request that ends or is refused, and for each resume.

The facts travel as the record's `fields`, for the formatter to write as text or JSON. An error's
message is left out, since it can quote the prompt.
"""

import logging
from typing import Any

from common.errors import RequestError
from common.messages import Finished
from gateway.keys import Caller
from gateway.reply import Reply
from gateway.request import ChatPrompt, Prompt

_LONGEST_PATH = 200

log = logging.getLogger(__name__)


def log_reply(
    kind: str, reply: Reply, caller: Caller, seconds: float, prompt: Prompt | None = None
) -> None:
    fields: dict[str, Any] = {
        "id": reply.id,
        "model": reply.model,
        "outcome": reply.outcome,
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
    }
    durations = {"first_token_ms": reply.first_token_seconds, "total_ms": seconds}
    match reply.ending:
        case Finished(timings=timings):
            fields["cached_tokens"] = timings.cached
            fields |= {"draft_n": timings.proposed, "draft_n_accepted": timings.accepted}
            durations = {
                "queue_ms": timings.queue_seconds,
                "prompt_ms": timings.prompt_seconds,
                "decode_ms": timings.decode_seconds,
            } | durations
        case RequestError(code=code):
            fields["error"] = code
    fields |= {name: round(1000 * time, 1) for name, time in durations.items() if time is not None}
    if caller.name:
        fields["key"] = caller.name
    if prompt:
        fields["prompt"] = prompt.messages if isinstance(prompt, ChatPrompt) else prompt.text
    log.info(kind, extra={"fields": fields})


def log_refusal(path: str, error: RequestError) -> None:
    fields = {"path": path[:_LONGEST_PATH], "status": error.status, "error": error.code}
    log.info("refused", extra={"fields": fields | ({"param": error.param} if error.param else {})})
