"""Turns a message's parts into text and images, whatever their type.

Clients send the whole chat again with each turn, so refusing one part of its history would refuse
every later turn. A part that no model can read therefore becomes a short note. Only in the
newest user message is it refused, since the user can still take it out. The same rule is
applied to images later, when the model is known.
"""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Annotated, Any

import msgspec

from gateway.attachments import Attachment
from gateway.dialects.fields import convert, required, unsupported_type
from gateway.request import TemplateMessage

# Under this key a message lists its attachments, until it becomes part of a prompt.
IMAGES = "images"

# Claude Code opens its system prompt with this line, whose values change between requests.
_BILLING_HEADER = re.compile(
    r"^x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\s]*;?)*\s*", re.IGNORECASE | re.MULTILINE
)
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning.text")


class Thought(msgspec.Struct):
    text: str = ""


class ImageUrl(msgspec.Struct):
    url: Annotated[str, msgspec.Meta(description="A data URL, or base64")] = ""


class Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[Thought] | None = None
    title: str | None = None
    image_url: ImageUrl | str | None = None
    source: Any = None
    data: Any = None
    content: Any = None
    tool_name: str | None = None

    @property
    def is_reasoning(self) -> bool:
        return self.type in _REASONING_TYPES


Parts = str | list[Part | str] | None


def newest_question(roles: Sequence[str | None]) -> int | None:
    """Returns the index of the last user message, unless the model has already replied to it. A
    reply at the very end does not count, since the model is to continue it."""
    for index in reversed(range(len(roles))):
        if roles[index] == "user":
            return index
        if roles[index] == "assistant" and index < len(roles) - 1:
            break
    return None


def content_of(
    content: str | Sequence[Part | str] | None,
    path: str,
    *,
    is_newest: bool = False,
    describe_tool: Callable[[str], str] = "The tool `{}` is now available.".format,
) -> TemplateMessage:
    """Returns the content of a message or a tool's result, without any reasoning."""
    if not isinstance(content, Sequence) or isinstance(content, str):
        return {"content": content or ""}
    texts: list[str | Attachment] = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif part.type == "tool_reference":
            texts.append(describe_tool(required(part.tool_name, f"{path}[{index}].tool_name")))
        elif not part.is_reasoning:
            texts += read_part(part, f"{path}[{index}]", is_newest=is_newest)
    return joined(texts)


def joined(pieces: Sequence[str | Attachment]) -> TemplateMessage:
    """Joins texts by line breaks. As in llama-server, an image has none on either side."""
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    text = "".join(
        ("\n" * is_text).join(each if isinstance(each, str) else each.marker for each in run)
        for is_text, run in runs
    )
    images = [piece for piece in pieces if isinstance(piece, Attachment)]
    return {"content": text} | ({IMAGES: images} if images else {})


def split_images(
    messages: list[TemplateMessage],
) -> tuple[list[TemplateMessage], list[Attachment]]:
    """Returns the messages as a template takes them, and their attachments."""
    images = [image for message in messages for image in message.get(IMAGES, ())]
    if images:
        messages = [{k: v for k, v in message.items() if k != IMAGES} for message in messages]
    return messages, images


def content_of_result(output: Any, path: str, **options: Any) -> TemplateMessage:
    """Validates what a tool returned, and gives its content."""
    parts = output if isinstance(output, str | None) else convert(output, list[Part | str], path)
    return content_of(parts, path, **options)


def read_part(part: Part, path: str, *, is_newest: bool) -> list[str | Attachment]:
    if part.type in _TEXT_TYPES:
        return [required(part.text, f"{path}.text")]
    if part.type in _IMAGE_TYPES:
        return [attachment(_image_source(part), path, is_newest=is_newest)]
    if part.type == "refusal":
        return [part.refusal or ""]
    if (pieces := _document(part, path, is_newest=is_newest)) is not None:
        return [part.title, *pieces] if part.title else pieces
    if is_newest:
        raise unsupported_type(path, part.type, "text and images are")
    return [left_out(part.type)]


def attachment(source: str, path: str, *, is_newest: bool) -> Attachment:
    image = Attachment(source, path, is_newest)
    if is_newest and image.problem:
        raise image.refusal(image.problem, "unsupported")
    return image


def reasoning_of_parts(content: str | Sequence[Part | str] | None) -> str:
    parts = [p for p in content or () if isinstance(p, Part)] if isinstance(content, list) else []
    given = (part.thinking or part.text or "" for part in parts if part.is_reasoning)
    texts = (each if isinstance(each, str) else "\n".join(t.text for t in each) for each in given)
    return "\n".join(filter(None, texts))


def left_out(kind: str) -> str:
    name = kind[:40].removeprefix("input_").removesuffix("_url").replace("_", " ")
    return f"({name} left out: this model cannot read it)"


def without_billing_header(system: str) -> str:
    return _BILLING_HEADER.sub("", system)


def _image_source(part: Part) -> str:
    """Finds an image in OpenAI's form, in Anthropic's, or in that of an MCP tool's result."""
    url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
    source = part.source if isinstance(part.source, dict) else {}
    given = (url, source.get("data"), source.get("url"), part.data)
    return next((each for each in given if each and isinstance(each, str)), "")


def _document(part: Part, path: str, *, is_newest: bool) -> list[str | Attachment] | None:
    """Returns what a document or a search result holds, unless it is a file such as a PDF."""
    source = part.source if isinstance(part.source, dict) else {}
    if part.type == "document" and source.get("type") in ("text", "content"):
        body, path = source.get("data", source.get("content")), f"{path}.source.content"
    elif part.type == "search_result":
        body, path = msgspec.to_builtins(part.content), f"{path}.content"
    else:
        return None
    if not isinstance(body, list):
        return [body] if isinstance(body, str) else None
    return [
        _document_block(block, f"{path}[{index}]", is_newest=is_newest)
        for index, block in enumerate(body)
        if isinstance(block, dict)
    ]


def _document_block(block: dict[str, Any], path: str, *, is_newest: bool) -> str | Attachment:
    if block.get("type") == "image":
        return attachment(
            _image_source(Part(source=block.get("source"))), path, is_newest=is_newest
        )
    return str(block.get("text") or left_out(str(block.get("type"))))
