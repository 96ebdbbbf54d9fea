"""Groups a reply's pieces into blocks, for the dialects that open and close each one."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from common.protocol.messages import Logprob
from gateway.generation.reply import Reply
from gateway.output.parser import Kind


@dataclass
class Block:
    index: int
    kind: Kind  # a call's arguments are its text
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> Any:
        """A call's arguments as JSON to embed, which is an empty object if they were cut short."""
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(self.text, type=msgspec.Raw)
        return {}


Change = tuple[Literal["open", "add", "close"], Block, list[Logprob]]


async def changes(reply: Reply) -> AsyncIterator[Change]:
    """Yields each change to a block. With "add", its last part and the logprobs are new."""
    (choice,), block, calls = reply.choices, None, 0
    pending: list[Logprob] = []
    async for step in reply.steps():
        pending += step.tokens.logprobs or ()
        for kind, text in step.pieces:
            if block is None or kind not in ("arguments", block.kind) or kind == "call":
                if block:
                    yield "close", block, []
                block = Block(block.index + 1 if block else 0, kind)
                if kind == "call":
                    block.name, block.call_id, calls = text, reply.call_id(choice, calls), calls + 1
                yield "open", block, []
            if kind != "call":
                logprobs, pending = pending, []
                block.parts.append(text)
                block.logprobs += logprobs
                yield "add", block, logprobs
    if block:
        block.is_cut = choice.finish_reason in ("length", "abort") or choice.is_in_call
        yield "close", block, []


async def all_blocks(reply: Reply) -> list[Block]:
    return [block async for change, block, _ in changes(reply) if change == "close"]
