"""The JSON that several dialects write alike: errors, llama-server's `timings`, and logprobs."""

import math
from importlib.metadata import version

from common.errors import RequestError
from common.protocol.messages import Logprob
from gateway.dialects import overflow
from gateway.dialects.fields import Json
from gateway.generation.reply import Choice

FINGERPRINT = f"paceline-{version('paceline')}"


def error_body(error: RequestError, overflow_phrase: str = overflow.OPENAI) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    message = overflow.worded(error, overflow_phrase)
    details = {"message": message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def timings(choice: Choice) -> Json:
    spent = choice.timings
    # The first token comes from prefill, so it is no part of the decoding speed.
    decoded = max(choice.completion_tokens - spent.inherited - 1, 0)
    has_ended = choice.finish_reason == "length"
    uncached = choice.prompt_tokens - spent.cached
    prefilled = uncached + spent.inherited if choice.completion_tokens or has_ended else 0
    return {
        "queue_ms": round(1000 * spent.queue_seconds, 3),
        "cache_n": spent.cached,
        "prompt_n": uncached,
        **_speed("prompt", prefilled, spent.prompt_seconds),
        "predicted_n": choice.completion_tokens,
        **_speed("predicted", decoded, spent.decode_seconds),
        "draft_n": spent.proposed,
        "draft_n_accepted": spent.accepted,
    }


def logprob_entry(logprob: Logprob, *, with_id: bool = False, as_prob: bool = False) -> Json:
    name = "prob" if as_prob else "logprob"

    def entry(each: Logprob) -> Json:
        value = math.exp(each.logprob) if as_prob else each.logprob
        text = {"token": token_text(each), "bytes": list(each.piece), name: value}
        return {"id": each.id} | text if with_id else text

    return entry(logprob) | {f"top_{name}s": list(map(entry, logprob.top))}


def token_text(logprob: Logprob) -> str:
    """Returns a token's text. Partial UTF-8 is escaped, so that no two such tokens look alike."""
    return logprob.piece.decode(errors="backslashreplace")


def _speed(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_ms": round(1000 * seconds, 3),
        f"{phase}_per_token_ms": round(1000 * seconds / tokens, 3) if tokens else 0.0,
        f"{phase}_per_second": round(tokens / seconds, 3) if seconds else 0.0,
    }
