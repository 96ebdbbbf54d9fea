"""Parses the bodies of OpenAI's chat and completion requests, with llama-server's extra fields."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from common.broker.gateway_side import Priority
from common.broker.scripts import LONGEST_GRACE_SECONDS
from common.errors import RequestError
from gateway.request import REQUEST_ID, ChatPrompt, GenerationRequest, Prediction, Prompt, RawPrompt

_MOST_STOPS = 64
_LONGEST_STOP = 1024
_MOST_ITEMS = 4096  # of a list or object, and of all messages' parts together
_ROLES = {"developer": "system", **{r: r for r in ("system", "user", "assistant", "tool")}}

# Options that would change the result and are not supported, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "n_probs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "response_format": ({}, {"type": "text"}),
    "json_schema": (),
    "grammar": ("",),
    "audio": (),
    "modalities": ([], ["text"]),
    "web_search_options": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "lora": ([],),
}

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]
_Count = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 stands for "no limit"


class _Sampling(msgspec.Struct, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: _Count | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repeat_penalty: _RepeatPenalty | None = None
    repeat_last_n: _Count | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None


class _Prediction(msgspec.Struct):
    content: str | list[_Part | str] | None
    type: str | None = None


class _Options(msgspec.Struct):
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    seed: int | None = None
    max_completion_tokens: _Count | None = None
    max_tokens: _Count | None = None
    n_predict: _Count | None = None
    stop: str | list[str | None] = []
    ignore_eos: bool = False
    repetition_penalty: _RepeatPenalty | None = None
    logit_bias: dict[str, Any] | list[tuple[Any, Any]] = {}
    prediction: _Prediction | None = None
    token_origins: bool = False
    cache_prompt: bool | int = True
    priority: Any = None
    service_tier: Any = None
    grace_seconds: Annotated[float, Meta(ge=0, le=LONGEST_GRACE_SECONDS)] = 0.0


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part | str] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class _Chat(msgspec.Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]


class _Completion(msgspec.Struct):
    prompt: str | list[Any]


@dataclass(frozen=True)
class OpenAiRequest:
    generation: GenerationRequest
    stream: bool
    include_usage: bool


def parse_chat(body: dict[str, Any]) -> OpenAiRequest:
    fields = _given_fields(body)
    messages = _convert(fields, _Chat).messages
    prompt = ChatPrompt([_message(m, f"messages[{i}]") for i, m in enumerate(messages)])
    return _request(fields, prompt, "chatcmpl")


def parse_completion(body: dict[str, Any]) -> OpenAiRequest:
    fields = _given_fields(body)
    match _convert(fields, _Completion).prompt:
        case str(text) | [str(text)]:
            return _request(fields, RawPrompt(text), "cmpl")
    raise _invalid("prompt", "must be one string: token ids and batches are not supported")


def _request(fields: dict[str, Any], prompt: Prompt, id_prefix: str) -> OpenAiRequest:
    _refuse_unsupported(fields)
    options = _convert(fields, _Options)
    if options.request_id is not None and not REQUEST_ID.fullmatch(options.request_id):
        raise _invalid("request_id", "must be 1 to 128 letters, digits, hyphens or underscores")

    sampling = msgspec.to_builtins(_convert(fields, _Sampling)) | _bias(options.logit_bias)
    if options.repetition_penalty is not None:
        sampling.setdefault("repeat_penalty", options.repetition_penalty)
    if options.seed not in (None, -1):  # -1 is llama-server's "pick one"
        sampling["seed"] = options.seed % 2**63
    generation = GenerationRequest(
        id=options.request_id or f"{id_prefix}-{secrets.token_hex(16)}",
        prompt=prompt,
        model=options.model,
        sampling=sampling,
        max_tokens=_max_tokens(options),
        stop=_stops(options.stop),
        ignore_eos=options.ignore_eos,
        prediction=_prediction(options.prediction) if options.prediction else None,
        token_origins=options.token_origins,
        cache_prompt=bool(options.cache_prompt),
        priority=_priority(options),
        grace_seconds=options.grace_seconds,
    )
    include_usage = bool(options.stream_options and options.stream_options.include_usage)
    return OpenAiRequest(generation, options.stream, include_usage)


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if name in ("tools", "functions") and "none" in (
            fields.get("tool_choice"),
            fields.get("function_call"),
        ):
            continue
        # On completions, `logprobs: 0` asks for the chosen token's, and is not `false`.
        asks_anyway = name == "logprobs" and not isinstance(fields.get(name), bool)
        if name in fields and (fields[name] not in harmless or asks_anyway):
            raise RequestError(f"`{name}` is not supported.", param=name, code="unsupported")


def _message(message: _Message, path: str) -> dict[str, str]:
    if message.role not in _ROLES:
        raise _invalid(f"{path}.role", f"must be one of: {', '.join(_ROLES)}")
    if message.tool_calls or message.function_call:
        name = "tool_calls" if message.tool_calls else "function_call"
        raise _invalid(f"{path}.{name}", "is not supported", code="unsupported")
    if message.content is None and message.role != "assistant":
        raise _invalid(f"{path}.content", "is required")
    content = message.content or ""
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{path}.content[{i}]") for i, part in enumerate(content))
    extras = {"name": message.name, "tool_call_id": message.tool_call_id}
    return {"role": _ROLES[message.role], "content": content} | {
        key: value for key, value in extras.items() if value is not None
    }


def _text(part: _Part | str, path: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "input_text", "output_text"):
        raise _invalid(path, f"has type {part.type[:40]!r}; only text is supported", "unsupported")
    if part.text is None:
        raise _invalid(f"{path}.text", "is required")
    return part.text


def _prediction(prediction: _Prediction) -> Prediction | None:
    if prediction.type not in (None, "content"):
        raise _invalid("prediction.type", "must be `content`")
    text = prediction.content or ""
    if isinstance(text, list):
        text = "".join(_text(part, f"prediction.content[{i}]") for i, part in enumerate(text))
    return Prediction(text) if text else None


def _priority(options: _Options) -> Priority:
    """Also takes vLLM's numbers, of which the higher wait, and OpenAI's `flex` tier. Clients send
    other servers' values too, and those change nothing."""
    given = str(options.priority).lower()
    if options.priority is None:
        return "background" if options.service_tier == "flex" else "interactive"
    with suppress(ValueError):
        return "background" if given in ("background", "low") or float(given) > 0 else "interactive"
    return "interactive"


def _max_tokens(options: _Options) -> int | None:
    for name in ("max_completion_tokens", "max_tokens", "n_predict"):
        count: int | None = getattr(options, name)
        if count == 0:
            raise _invalid(name, "must be at least 1")
        if count is not None:
            return None if count == -1 else count
    return None


def _stops(stop: str | list[str | None]) -> list[str]:
    stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
    if len(stops) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stops):
        raise _invalid("stop", f"takes up to {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
    return stops


def _bias(entries: dict[str, Any] | list[tuple[Any, Any]]) -> dict[str, Any]:
    """Takes OpenAI's object, or llama-server's pairs. A bias of `false` bans the token."""
    bias, banned = {}, []
    for key, value in entries.items() if isinstance(entries, dict) else entries:
        try:
            token = msgspec.convert(key, _Count, strict=False)
            if value is False:
                banned.append(token)
            elif value is not None:
                bias[token] = msgspec.convert(
                    value, Annotated[float, Meta(ge=-100, le=100)], strict=False
                )
        except msgspec.ValidationError:
            raise _invalid("logit_bias", "must map token ids to numbers from -100 to 100") from None
    return {"logit_bias": bias, "banned": banned}


def _given_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Drops nulls. Refuses long lists first, since walking them would stall every stream."""
    for name in ("messages", "prompt", "stop", "logit_bias"):
        if isinstance(body.get(name), list | dict) and len(body[name]) > _MOST_ITEMS:
            raise _invalid(name, f"takes up to {_MOST_ITEMS} entries")
    for name, holders in (
        ("messages", body.get("messages")),
        ("prediction", [body.get("prediction")]),
    ):
        if isinstance(holders, list):
            contents = (holder.get("content") for holder in holders if isinstance(holder, dict))
            if sum(len(content) for content in contents if isinstance(content, list)) > _MOST_ITEMS:
                raise _invalid(name, f"takes up to {_MOST_ITEMS} content parts in all")
    return {name: value for name, value in body.items() if value is not None}


_Shape = TypeVar("_Shape")


def _convert(fields: dict[str, Any], shape: type[_Shape]) -> _Shape:
    try:
        # Not strict, so that 100.0 and "100" pass for 100.
        return msgspec.convert(fields, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$")
    path = location.strip(".`")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        raise _invalid(f"{path}.{missing[1]}".lstrip("."), "is required")
    raise _invalid(path, f"is not valid: {problem[0].lower()}{problem[1:].replace(' | null', '')}")


def _invalid(param: str, problem: str, code: str = "invalid_request") -> RequestError:
    return RequestError(f"`{param}` {problem}.", param=param, code=code)
