"""Formats replies and errors as Anthropic does."""

from collections.abc import AsyncIterator

from common.errors import RequestError
from gateway.dialects import overflow
from gateway.dialects.blocks import Block, all_blocks, changes
from gateway.dialects.fields import Json
from gateway.generation.reply import Reply
from gateway.generation.streams import Chunk, Formatter

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error")
    message = overflow.worded(error, overflow.ANTHROPIC)
    details = {"type": kind, "message": message, "param": error.param, "code": error.code}
    return {"type": "error", "error": details}


async def whole_reply(reply: Reply) -> Json:
    content = list(map(_block, await all_blocks(reply)))
    return _message(reply) | {"content": content, "usage": _usage(reply)} | _ending(reply)


async def chunks(reply: Reply) -> AsyncIterator[Chunk]:
    reply.keep_alive = lambda: {"type": "ping"}
    await reply.wait_for_size()
    yield 0, {"type": "message_start", "message": _message(reply)}
    async for change, block, _ in changes(reply):
        if change == "open":
            event, fields = "start", {"content_block": _block(block)}
        elif change == "add":
            kind, field = _DELTAS[block.kind]
            event, fields = "delta", {"delta": {"type": kind, field: block.parts[-1]}}
        else:
            event, fields = "stop", {}
        yield 0, {"type": f"content_block_{event}", "index": block.index, **fields}
    yield 0, {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
    yield 0, {"type": "message_stop"}


FORMATTERS = {"anthropic": Formatter(whole_reply, chunks, error_body, names_events=True)}


def _message(reply: Reply) -> Json:
    return {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": 0},
    }


def _block(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}


def _ending(reply: Reply) -> Json:
    (choice,) = reply.choices
    reason = choice.finish_reason or ""
    if reason == "stop" and choice.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
    return {"stop_reason": _STOP_REASONS.get(reason, reason), "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.completion_tokens,
    }
