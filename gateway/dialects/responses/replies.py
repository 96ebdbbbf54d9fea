"""Formats a reply as a response, and as the events that build one up."""

import itertools
from collections.abc import AsyncIterator, Iterator

from common.errors import RequestError
from common.protocol.messages import Logprob
from gateway.dialects.blocks import Block, all_blocks, changes
from gateway.dialects.fields import Json
from gateway.dialects.shared_json import error_body, logprob_entry
from gateway.generation.reply import Reply
from gateway.generation.streams import Chunk, Formatter

_ITEM_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}

_STREAMS = {
    "content": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_DEFAULTS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}


def response_so_far(reply: Reply, status: str = "in_progress") -> Json:
    return {
        "id": reply.id,
        "object": "response",
        "created_at": reply.view.created,
        "model": reply.model,
        "status": status,
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **_DEFAULTS,
        **reply.echo,
    }


async def whole_reply(reply: Reply) -> Json:
    return _finished(reply, await all_blocks(reply))


def failed(reply: Reply, error: RequestError) -> Json:
    code = "invalid_prompt" if error.status < 500 else "server_error"
    return response_so_far(reply, "failed") | {"error": {"code": code, "message": error.message}}


async def chunks(reply: Reply) -> AsyncIterator[Chunk]:
    numbers = itertools.count()
    async for kind, fields in _events(reply):
        yield 0, {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}


def error_event(error: RequestError) -> Json:
    """Formats an error. Clients look for its fields both at the top and under `error`."""
    body = error_body(error)
    return body["error"] | {"type": "error", "sequence_number": -1} | body  # type: ignore[no-any-return]


FORMATTERS = {"response": Formatter(whole_reply, chunks, error_event, names_events=True)}


async def _events(reply: Reply) -> AsyncIterator[tuple[str, Json]]:
    for kind in ("created", "in_progress"):
        yield kind, {"response": response_so_far(reply)}
    blocks = []
    async for change, block, logprobs in changes(reply):
        for event in _block_events(reply, change, block, logprobs):
            yield event
        blocks += [block] if change == "close" else []
    response = _finished(reply, blocks)
    yield "completed" if response["status"] == "completed" else "incomplete", {"response": response}


def _block_events(
    reply: Reply, change: str, block: Block, logprobs: list[Logprob]
) -> Iterator[tuple[str, Json]]:
    is_call, stream = block.kind == "call", _STREAMS[block.kind]
    address = {"item_id": _item_id(reply, block), "output_index": block.index}
    address |= {} if is_call else {"content_index": 0}

    def shown(logprobs: list[Logprob]) -> Json:
        return {"logprobs": list(map(logprob_entry, logprobs))} if block.kind == "content" else {}

    if change == "add":
        yield f"{stream}.delta", address | {"delta": block.parts[-1]} | shown(logprobs)
    elif change == "open":
        item = _item(reply, block) | {"status": "in_progress"}
        item |= {} if is_call else {"content": []}
        yield "output_item.added", {"output_index": block.index, "item": item}
        if not is_call:
            yield "content_part.added", address | {"part": _part(block)}
    else:
        text = {"arguments": block.text, "name": block.name} if is_call else {"text": block.text}
        yield f"{stream}.done", address | text | shown(block.logprobs)
        if not is_call:
            yield "content_part.done", address | {"part": _part(block)}
        yield "output_item.done", {"output_index": block.index, "item": _item(reply, block)}


def _finished(reply: Reply, blocks: list[Block]) -> Json:
    (choice,) = reply.choices
    status = {"length": "incomplete", "abort": "cancelled"}.get(choice.finish_reason or "")
    return response_so_far(reply, status or "completed") | {
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": [_item(reply, block) for block in blocks],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def _item_id(reply: Reply, block: Block) -> str:
    """Returns an item's id. It holds the response's, since an `item_reference` gives no other."""
    return f"{_ITEM_PREFIXES[block.kind]}_{block.index}_{reply.id}"


def _item(reply: Reply, block: Block) -> Json:
    item = {"id": _item_id(reply, block), "status": "incomplete" if block.is_cut else "completed"}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
    return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = list(map(logprob_entry, block.logprobs))
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
