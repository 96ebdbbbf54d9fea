"""The options that every dialect takes: OpenAI's sampling, llama-server's, and Paceline's own."""

import secrets
import time
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from common.broker.scripts import LONGEST_GRACE_SECONDS
from common.broker.submission import Priority
from gateway.dialects.fields import MAX_STOPS, Content, invalid, text_of
from gateway.generation.reply import View
from gateway.request import MAX_CHOICES, REQUEST_ID, Format, GenerationRequest, Prediction, Prompt

_LONGEST_STOP = 1024

# Options that would change the result and are not supported, with the values that change nothing.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["audio", "web_search_options", "chat_template", "allowed_token_ids"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["functions", "bad_words", "stop_token_ids", "lora", "image_data"], ([],)),
    **dict.fromkeys(["echo", "include_stop_str_in_output", "use_beam_search"], (False,)),
    **dict.fromkeys(["post_sampling_probs", "grammar_lazy"], (False,)),
    **dict.fromkeys(["min_tokens", "dynatemp_range", "mirostat", "dry_multiplier"], (0,)),
    "xtc_probability": (0,),
    "best_of": (1,),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "function_call": ("auto", "none"),
    "modalities": ([], ["text"]),
    "structured_outputs": ({},),
}

Count = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 stands for "no limit"
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
Stops = str | list[str | None]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]


class _Sampling(msgspec.Struct, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Count | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repeat_penalty: _RepeatPenalty | None = None
    repeat_last_n: Count | None = None


class PredictedOutput(msgspec.Struct):
    content: Content
    type: str | None = None


class Options(_Sampling, kw_only=True):
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    seed: int | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    stop: Stops = []
    ignore_eos: bool = False
    repetition_penalty: _RepeatPenalty | None = None
    logit_bias: dict[str, Any] | list[tuple[Any, Any]] = {}
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    prediction: PredictedOutput | None = None
    cache_prompt: bool | int = True
    priority: Any = None
    service_tier: Any = None
    grace_seconds: Annotated[float, Meta(ge=0, le=LONGEST_GRACE_SECONDS)] = 0.0


class ParsedRequest(NamedTuple):
    generation: GenerationRequest
    view: View
    is_streamed: bool


def parsed(
    options: Options,
    prompts: list[Prompt],
    id_prefix: str,
    view: View,
    format: Format | None = None,
    **fields: Any,
) -> ParsedRequest:
    """Builds a request from the shared options, and the `fields` that a dialect read itself."""
    if options.request_id is not None and not REQUEST_ID.fullmatch(options.request_id):
        raise invalid("request_id", "must be 1 to 128 letters, digits, hyphens or underscores")
    generation = GenerationRequest(
        id=options.request_id or id_prefix + secrets.token_hex(16),
        prompts=prompts,
        model=options.model,
        sampling=_sampling(options),
        max_tokens=max_tokens(options),
        stop=stops(options.stop, "stop"),
        ignore_eos=options.ignore_eos,
        format=_format(options, format),
        prediction=_prediction(options.prediction) if options.prediction else None,
        cache_prompt=bool(options.cache_prompt),
        priority=_priority(options),
        grace_seconds=options.grace_seconds,
        **fields,
    )
    if len(prompts) * generation.n > MAX_CHOICES:
        raise invalid("prompt", f"and `n` may ask for {MAX_CHOICES} choices in all")
    view = msgspec.structs.replace(
        view,
        created=int(time.time()),
        n=generation.n,
        has_origins=generation.token_origins,
        has_logprobs=generation.logprobs is not None,
        has_event_ids=generation.grace_seconds > 0,
    )
    return ParsedRequest(generation, view, options.stream)


def max_tokens(options: Options) -> int | None:
    for name in ("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"):
        count: int | None = getattr(options, name)
        if count == 0:
            raise invalid(name, "must be at least 1")
        if count is not None:
            return None if count == -1 else count
    return None


def stops(stop: Stops, param: str) -> list[str]:
    texts = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
    if len(texts) > MAX_STOPS or any(len(text) > _LONGEST_STOP for text in texts):
        raise invalid(param, f"takes up to {MAX_STOPS} strings of {_LONGEST_STOP} characters")
    return texts


def _sampling(options: Options) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _Sampling.__struct_fields__}
    sampling = {name: value for name, value in given.items() if value is not None}
    if options.repetition_penalty is not None:
        sampling.setdefault("repeat_penalty", options.repetition_penalty)
    if options.seed not in (None, -1):  # -1 is llama-server's "pick one"
        sampling["seed"] = options.seed % 2**63
    return sampling | _bias(options.logit_bias)


def _format(options: Options, own: Format | None) -> Format | None:
    formats = [own] if own else []
    is_blank = options.json_schema == {} and options.grammar is not None  # as some web chats send
    if options.json_schema is not None and not is_blank:
        if own and own.schema == {"type": "object"}:  # `json_schema` says which object
            formats.clear()
        formats.append(Format("json_schema", options.json_schema))
    if options.grammar and options.grammar.strip():
        formats.append(Format("grammar", gbnf=options.grammar))
    if len(formats) > 1:
        raise invalid(formats[1].param, f"cannot be used with `{formats[0].param}`")
    return formats[0] if formats else None


def _prediction(prediction: PredictedOutput) -> Prediction | None:
    if prediction.type not in (None, "content"):
        raise invalid("prediction.type", "must be `content`")
    text = text_of(prediction.content, "prediction.content", "")
    return Prediction(text) if text else None


def _priority(options: Options) -> Priority:
    """Reads the priority, also as vLLM's number (higher is later) or OpenAI's `flex` tier.
    Clients send other servers' values too, and those are ignored."""
    given = str(options.priority).lower()
    if options.priority is None:
        return "background" if options.service_tier == "flex" else "interactive"
    with suppress(ValueError):
        return "background" if given in ("background", "low") or float(given) > 0 else "interactive"
    return "interactive"


def _bias(entries: dict[str, Any] | list[tuple[Any, Any]]) -> dict[str, Any]:
    """Reads `logit_bias` as OpenAI's object or llama-server's pairs. `false` bans the token."""
    bias, banned = {}, []
    for key, value in entries.items() if isinstance(entries, dict) else entries:
        try:
            token = msgspec.convert(key, Count, strict=False)
            if value is False:
                banned.append(token)
            elif value is not None:
                bias[token] = msgspec.convert(value, _Bias, strict=False)
        except msgspec.ValidationError:
            raise invalid("logit_bias", "must map token ids to numbers from -100 to 100") from None
    return {"logit_bias": bias, "banned": banned}
