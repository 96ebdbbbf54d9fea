"""Formats replies and errors as OpenAI does, with llama-server's `timings`."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from common.errors import RequestError
from common.messages import Finished, Timings, TokenOrigin, Tokens
from gateway.reply import Reply
from gateway.streams import Chunk, Form

_Json = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """Where chat and plain completions differ."""

    whole_object: str
    chunk_object: str
    whole: Callable[[str], _Json]
    piece: Callable[[str, bool], _Json]  # the text, and whether it is the first


def _chat_piece(text: str, is_first: bool) -> _Json:
    if is_first:
        return {"delta": {"role": "assistant", "content": text}}
    return {"delta": {"content": text} if text else {}}


_CHAT = Shape(
    "chat.completion",
    "chat.completion.chunk",
    whole=lambda text: {"message": {"role": "assistant", "content": text}},
    piece=_chat_piece,
)
_COMPLETION = Shape(
    "text_completion",
    "text_completion",
    whole=lambda text: {"text": text},
    piece=lambda text, _: {"text": text},
)
_SHAPES = {"chat": _CHAT, "completion": _COMPLETION}


def error_body(error: RequestError) -> _Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


async def whole_reply(reply: Reply) -> _Json:
    shape = _SHAPES[reply.view.form]
    pieces = [event async for event in reply.events() if isinstance(event, Tokens)]
    ending = reply.ending
    assert isinstance(ending, Finished)
    choice = _choice(shape.whole("".join(piece.text for piece in pieces)), ending.reason)
    choice |= _origins(reply, [origin for piece in pieces for origin in piece.origins])
    return _envelope(reply, shape.whole_object) | {
        "choices": [choice],
        "usage": _usage(reply, ending.timings),
        "timings": _timings(reply, ending.timings),
    }


async def chunks(reply: Reply) -> AsyncIterator[Chunk]:
    shape = _SHAPES[reply.view.form]
    envelope, is_first = _envelope(reply, shape.chunk_object), True
    async for event in reply.events():
        if isinstance(event, Tokens):
            content = shape.piece(event.text, is_first) | _origins(reply, event.origins)
            yield envelope | {"choices": [_choice(content, None)]}
            is_first = False
            continue
        last = envelope | {"choices": [_choice(shape.piece("", is_first), event.reason)]}
        if reply.view.include_usage:
            yield last
            last = envelope | {"choices": [], "usage": _usage(reply, event.timings)}
        yield last | {"timings": _timings(reply, event.timings)}
    yield b"[DONE]"


FORMS = dict.fromkeys(_SHAPES, Form(chunks, error_body))


def _envelope(reply: Reply, kind: str) -> _Json:
    return {"id": reply.id, "object": kind, "created": reply.view.created, "model": reply.model}


def _choice(content: _Json, finish_reason: str | None) -> _Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _origins(reply: Reply, origins: list[TokenOrigin]) -> _Json:
    if not reply.view.has_origins:
        return {}
    return {"origins": [{"origin": o.exact_origin or o.origin, "text": o.text} for o in origins]}


def _usage(reply: Reply, timings: Timings) -> _Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": timings.cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": timings.prediction_accepted,
            "rejected_prediction_tokens": timings.prediction_proposed - timings.prediction_accepted,
        },
    }


def _timings(reply: Reply, timings: Timings) -> _Json:
    # The first token comes from the prompt's pass, so it is no part of the decoding speed.
    decoded = max(reply.completion_tokens - timings.inherited - 1, 0)
    unknown = reply.prompt_tokens - timings.cached
    read = unknown + timings.inherited if reply.completion_tokens else 0
    return {
        "queue_ms": round(1000 * timings.queue_seconds, 3),
        "cache_n": timings.cached,
        "prompt_n": unknown,
        **_speed("prompt", read, timings.prompt_seconds),
        "predicted_n": reply.completion_tokens,
        **_speed("predicted", decoded, timings.decode_seconds),
        "draft_n": timings.proposed,
        "draft_n_accepted": timings.accepted,
    }


def _speed(phase: str, tokens: int, seconds: float) -> _Json:
    return {
        f"{phase}_ms": round(1000 * seconds, 3),
        f"{phase}_per_token_ms": round(1000 * seconds / tokens, 3) if tokens else 0.0,
        f"{phase}_per_second": round(tokens / seconds, 3) if seconds else 0.0,
    }
