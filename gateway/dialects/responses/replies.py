"""Formats a reply as a response, and as the events that build one up."""

from collections.abc import AsyncIterator, Iterator

from common.errors import RequestError
from common.protocol.messages import Logprob
from gateway.dialects import overflow, shared_json
from gateway.dialects.blocks import Block, all_blocks, changes
from gateway.dialects.fields import Json
from gateway.dialects.responses.tools import SEARCH, InputReader
from gateway.dialects.shared_json import logprob_entry
from gateway.generation.reply import Reply, ToolAlias
from gateway.generation.streams import Chunk, Formatter

_ITEM_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_STREAMS = {"content": "output_text", "reasoning": "reasoning_text"}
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
    code = overflow.CODE if error.code == overflow.CODE else code
    details = {"code": code, "message": overflow.worded(error, overflow.RESPONSES)}
    return response_so_far(reply, "failed") | {"error": details}


async def chunks(reply: Reply) -> AsyncIterator[Chunk]:
    number, blocks = -1, list[Block]()

    def progress() -> Json:
        """Repeats the last event's number, so that a resume counts the same events. It has the
        output so far, since some clients replace their copy of the response with this one."""
        output = [_item(reply, block) for block in blocks]
        for item in output[-1:]:
            item["status"] = "in_progress"
        response = response_so_far(reply) | {"output": output}
        return {"type": "response.in_progress", "sequence_number": number, "response": response}

    reply.keep_alive = progress
    async for kind, fields in _events(reply, blocks):
        number += 1
        yield 0, {"type": f"response.{kind}", "sequence_number": number, **fields}


def error_body(error: RequestError) -> Json:
    return shared_json.error_body(error, overflow.RESPONSES)


def error_event(error: RequestError) -> Json:
    """Formats an error. Clients look for its fields both at the top and under `error`."""
    body = error_body(error)
    return body["error"] | {"type": "error", "sequence_number": -1} | body  # type: ignore[no-any-return]


def failed_event(reply: Reply, error: RequestError) -> Json:
    """Formats the event that ends a failed stream. Codex reads only this one."""
    event = {"type": "response.failed", "sequence_number": -1, "response": failed(reply, error)}
    return event | error_body(error)


FORMATTERS = {
    "response": Formatter(whole_reply, chunks, error_event, names_events=True, failed=failed_event)
}


async def _events(reply: Reply, blocks: list[Block]) -> AsyncIterator[tuple[str, Json]]:
    """Yields each event's kind and fields, and adds each block to `blocks` as it opens."""
    for kind in ("created", "in_progress"):
        yield kind, {"response": response_so_far(reply)}
    async for progress in reply.progress():
        yield "in_progress", {"response": response_so_far(reply), "prompt_progress": progress}
    async for change, block, logprobs in changes(reply):
        if change == "open":
            blocks.append(block)
            reader = InputReader()
            item = _item(reply, block) | {"status": "in_progress"}
            item |= {} if block.kind == "call" else {"content": []}
            yield "output_item.added", {"output_index": block.index, "item": item}
        address = {"item_id": _item_id(reply, block), "output_index": block.index}
        if block.kind == "call":
            events = _call_events(change, block, _alias(reply, block), reader)
        else:
            events, address = _text_events(change, block, logprobs), address | {"content_index": 0}
        for kind, fields in events:
            yield kind, address | fields
        if change == "close":
            yield "output_item.done", {"output_index": block.index, "item": _item(reply, block)}
    response = _finished(reply, blocks)
    yield "completed" if response["status"] == "completed" else "incomplete", {"response": response}


def _text_events(change: str, block: Block, logprobs: list[Logprob]) -> Iterator[tuple[str, Json]]:
    stream = _TEXT_STREAMS[block.kind]

    def shown(logprobs: list[Logprob]) -> Json:
        return {"logprobs": list(map(logprob_entry, logprobs))} if block.kind == "content" else {}

    if change == "add":
        yield f"{stream}.delta", {"delta": block.parts[-1]} | shown(logprobs)
    elif change == "open":
        yield "content_part.added", {"part": _part(block)}
    else:
        yield f"{stream}.done", {"text": block.text} | shown(block.logprobs)
        yield "content_part.done", {"part": _part(block)}


def _call_events(
    change: str, block: Block, alias: ToolAlias, reader: InputReader
) -> Iterator[tuple[str, Json]]:
    match change, alias.kind:
        case "add", "function":
            yield "function_call_arguments.delta", {"delta": block.parts[-1]}
        case "close", "function":
            yield "function_call_arguments.done", {"arguments": block.text, "name": alias.name}
        case "add", "custom" if delta := reader.add(block.parts[-1]):
            yield "custom_tool_call_input.delta", {"delta": delta}
        case "close", "custom":
            yield "custom_tool_call_input.done", {"input": InputReader().add(block.text)}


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
        kind, fields = _call(block, _alias(reply, block))
        return {"type": kind, **item, "call_id": block.call_id, **fields}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
    return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _alias(reply: Reply, call: Block) -> ToolAlias:
    return reply.view.tool_aliases.get(call.name) or ToolAlias(call.name)


def _call(block: Block, alias: ToolAlias) -> tuple[str, Json]:
    """Returns the type of a call's item, and the fields that are particular to it."""
    if alias.kind == SEARCH:
        return "tool_search_call", {"execution": "client", "arguments": block.arguments}
    name = {"name": alias.name} | ({"namespace": alias.namespace} if alias.namespace else {})
    if alias.kind == "custom":
        return "custom_tool_call", name | {"input": InputReader().add(block.text)}
    return "function_call", name | {"arguments": block.text}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = list(map(logprob_entry, block.logprobs))
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
