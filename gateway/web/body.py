"""Reads a request's JSON, within limits that keep one body from stalling every stream."""

import codecs
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import anyio
import msgspec
from starlette.requests import Request

from common.errors import RequestError

MAX_BODY_BYTES = 8 * 2**20  # besides images
MAX_DEPTH = 64
MAX_VALUES = 2**18

_LARGEST_INLINE_BODY = 2**20
# No escape is longer, so none is under way after these bytes.
_NO_ESCAPE = re.compile(rb"[^\\]{6}")
_IMAGE_FIELDS = {"url", "image_url", "data", "multimodal_data"}
_GZIP_MAGIC = b"\x1f\x8b"
_OBJECT_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*["}]')
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_HIGH = re.compile(rb"%b(?!%b)" % (_HIGH, _LOW))
_LONE_LOW = re.compile(rb"%b(?<!%b.{6})" % (_LOW, _HIGH))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
# An opening bracket counts 2, and a closing one 0: one more than it changes the depth by.
_STEPS = bytes.maketrans(b"[{]}", b"\2\2\0\0")


async def read_json_object(request: Request) -> dict[str, Any]:
    """Reads and decodes the body, whatever its content type: `curl -d` calls JSON a form."""
    limit = request.app.state.max_body_bytes
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), limit)
    _check_encoding(body, request.headers.get("content-encoding", "").strip().lower())
    if len(body) <= _LARGEST_INLINE_BODY:
        return _decoded([bytes(body)])
    return await anyio.to_thread.run_sync(_decoded_with_images, body)


def _pieces(body: bytearray) -> Iterator[bytes]:
    """Cuts a body outside its escapes. A scan holds the GIL, and streams get their turn between
    pieces. Most pieces of an image have no escape at all, and need few scans."""
    start = 0
    while cut := _NO_ESCAPE.search(body, start + _LARGEST_INLINE_BODY):
        yield bytes(body[start : cut.end()])
        start = cut.end()
    yield bytes(body[start:])


def _decoded(pieces: list[bytes]) -> dict[str, Any]:
    _check_structure(b"".join(map(_punctuation, pieces)))
    try:
        text = b"".join(map(without_lone_surrogates, pieces)).removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not a JSON object in UTF-8: {error}") from None


def _decoded_with_images(body: bytearray) -> dict[str, Any]:
    excess = len(body) - MAX_BODY_BYTES
    if excess <= 0 or _OBJECT_START.match(body):
        pieces = list(_pieces(body))
        body.clear()  # one copy less
        fields = _decoded(pieces)
        if excess <= 0 or excess <= _image_bytes(fields):
            return fields
    message = f"The body is over {MAX_BODY_BYTES >> 20} MiB, which only images may take it past."
    raise RequestError(message, status=413, code="body_too_large")


def _image_bytes(value: Any, field: str = "") -> int:
    if isinstance(value, dict):
        return sum(_image_bytes(each, name) for name, each in value.items())
    if isinstance(value, list):
        return sum(_image_bytes(each, field) for each in value)
    return len(value) if isinstance(value, str) and field in _IMAGE_FIELDS else 0


def without_lone_surrogates(text: bytes) -> bytes:
    """Replaces each escaped half of a character in JSON with U+FFFD. JavaScript writes one when a
    string was cut inside an emoji, as agents cut long outputs."""
    # Escaped backslashes are set aside, so that each one left begins an escape. UTF-8 has no 0xFF.
    if b"\\" not in text or b"\xff" in text or not (b"\\ud" in text or b"\\uD" in text):
        return text
    text = text.replace(b"\\\\", b"\xff")
    for half in (_LONE_HIGH, _LONE_LOW):
        text = half.sub("\ufffd".encode(), text)
    return text.replace(b"\xff", b"\\\\")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is over {limit >> 20} MiB (--max-body)."
        raise RequestError(message, status=413, code="body_too_large")


def _check_encoding(body: bytearray, encoding: str) -> None:
    """Refuses a compressed body. Plain JSON passes under any label, such as a mistaken `utf-8`."""
    encoding = "gzip" if body.startswith(_GZIP_MAGIC) else encoding
    if encoding not in ("", "identity") and not _OBJECT_START.match(body):
        message = f"`Content-Encoding: {encoding[:40]}` is not supported: send the JSON as it is."
        raise RequestError(message, status=415, code="unsupported_encoding")


def _punctuation(text: bytes) -> bytes:
    """Returns the brackets, the commas, and the quotes that are not escaped."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return text.translate(None, _NOT_STRUCTURE)


def _check_structure(syntax: bytes) -> None:
    """Checks depth and size by the punctuation outside strings, far quicker than by decoding."""
    # A value has at most two strings: itself and its name.
    has_too_many = syntax.count(b'"') > 4 * MAX_VALUES
    syntax = b"" if has_too_many else b"".join(syntax.split(b'"')[::2])
    steps = syntax.translate(_STEPS, b",")
    opened = steps.count(2)
    if opened > MAX_DEPTH:
        depths = accumulate(
            steps[: 2 * MAX_VALUES], lambda depth, step: depth + step - 1, initial=0
        )
        if any(depth > MAX_DEPTH for depth in depths):
            raise RequestError(f"The body is nested too deeply: {MAX_DEPTH} levels are allowed.")
    if has_too_many or syntax.count(b",") + opened > MAX_VALUES:
        raise RequestError(f"The body has over {MAX_VALUES} values.")
