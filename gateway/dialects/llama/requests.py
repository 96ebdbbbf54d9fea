"""Parses the bodies of llama-server's own routes."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gateway.dialects import options
from gateway.dialects.fields import parse
from gateway.dialects.prompts import Prompts, prompts_of
from gateway.dialects.sampling import Count
from gateway.generation.reply import View
from gateway.request import InfillPrompt, Prompt

_FieldPath = Annotated[str, Meta(max_length=64)]


class _LlamaOptions(options.Options, kw_only=True):
    n_cmpl: options.Choices | None = None
    n: options.Choices = 1
    n_probs: options.TopLogprobs = 0
    n_indent: Count = 0
    t_max_predict_ms: Annotated[float, Meta(ge=-1, le=2**31)] = 0
    return_tokens: bool = False
    response_fields: Annotated[list[_FieldPath], Meta(max_length=32)] = []


class LlamaCompletionBody(_LlamaOptions, kw_only=True):
    prompt: Prompts


class OtherFile(msgspec.Struct):
    text: str
    filename: str = "tmp"


class InfillBody(_LlamaOptions, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = []
    prompt: str = ""


class TokenizeBody(msgspec.Struct):
    content: str | list[str | int] = ""
    add_special: bool = False
    # vLLM's names for those two, which evaluation harnesses send.
    prompt: str | None = None
    add_special_tokens: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    model: str | None = None


class DetokenizeBody(msgspec.Struct):
    tokens: list[int] = []
    model: str | None = None


def parse_completion(body: dict[str, Any]) -> options.ParsedRequest:
    given = parse(body, LlamaCompletionBody, options.UNSUPPORTED)
    return _parsed(given, prompts_of(given.prompt))


def parse_infill(body: dict[str, Any]) -> options.ParsedRequest:
    given = parse(body, InfillBody, options.UNSUPPORTED)
    files = [(file.filename, file.text) for file in given.input_extra]
    reply_tokens = 1 if given.n_predict == 0 else options.max_tokens(given) or 2**31
    texts = given.input_prefix, given.input_suffix, given.prompt
    return _parsed(given, [InfillPrompt(*texts, files, reply_tokens, "input_prefix")])


def _parsed(given: _LlamaOptions, prompts: list[Prompt]) -> options.ParsedRequest:
    # Editors send 0 to have a prompt cached. Prefill still yields a token, which is not sent.
    is_silent = given.n_predict == 0
    view = View(
        form="llama",
        is_silent=is_silent,
        has_token_ids=given.return_tokens or given.stream,
        fields=given.response_fields,
    )
    return options.parsed(
        replace(given, max_completion_tokens=1) if is_silent else given,
        prompts,
        "cmpl-",
        view,
        n=given.n_cmpl or given.n,
        logprobs=given.n_probs or None,
        least_indent=max(given.n_indent, 0),
        soft_seconds=given.t_max_predict_ms / 1000 if given.t_max_predict_ms > 0 else None,
    )
