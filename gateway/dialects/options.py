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
from gateway.dialects.sampling import (
    Count,
    SamplingOptions,
    breakers_of,
    sampling_of,
    text_biases_of,
)
from gateway.generation.reply import View
from gateway.reasoning import LONGEST_BUDGET_MESSAGE, Reasoning
from gateway.request import MAX_CHOICES, REQUEST_ID, Format, GenerationRequest, Prediction, Prompt

_LONGEST_STOP = 1024

# Options that would change the result and are not supported, with the values that change nothing.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["audio", "web_search_options", "chat_template", "allowed_token_ids"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["functions", "bad_words", "stop_token_ids", "lora", "image_data"], ([],)),
    **dict.fromkeys(["echo", "include_stop_str_in_output", "use_beam_search"], (False,)),
    "grammar_lazy": (False,),
    **dict.fromkeys(["min_tokens", "dynatemp_range", "mirostat"], (0,)),
    **{f"reasoning_budget_{name}": ("", []) for name in ("start_tag", "end_tag", "end_tags")},
    "best_of": (1,),
    "truncate_prompt_tokens": (),
    "function_call": ("auto", "none"),
    "modalities": ([], ["text"]),
    "structured_outputs": ({},),
}

TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
Stops = str | list[str | None]


class PredictedOutput(msgspec.Struct):
    content: Content
    type: str | None = None


class Options(SamplingOptions, kw_only=True):
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    stop: Stops = msgspec.field(default_factory=list)
    ignore_eos: bool = False
    post_sampling_probs: bool = False
    return_progress: bool = False
    reasoning_budget_tokens: Count | None = None
    thinking_budget_tokens: Count | None = None
    thinking_token_budget: Count | None = None  # vLLM's name
    reasoning_budget_message: Annotated[str, Meta(max_length=LONGEST_BUDGET_MESSAGE)] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    prediction: PredictedOutput | None = None
    cache_prompt: bool | int = True
    cache_salt: str | int = ""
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
    reasoning: Reasoning | None = None,
    **fields: Any,
) -> ParsedRequest:
    """Builds a request from the shared options, and the `fields` that a dialect read itself."""
    generation = GenerationRequest(
        id=request_id_of(options.request_id, id_prefix),
        prompts=prompts,
        model=options.model,
        sampling=sampling_of(options),
        text_biases=text_biases_of(options),
        dry_breakers=breakers_of(options),
        post_sampling_probs=options.post_sampling_probs,
        reports_progress=options.return_progress and options.stream,
        max_tokens=max_tokens(options),
        stop=stops(options.stop, "stop"),
        ignore_eos=options.ignore_eos,
        format=_format(options, format),
        reasoning=_with_budget(reasoning or Reasoning(), options),
        prediction=_prediction(options.prediction) if options.prediction else None,
        cache_prompt=bool(options.cache_prompt),
        cache_salt=str(options.cache_salt),
        priority=priority_of(options.priority, options.service_tier),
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
        has_probs=generation.post_sampling_probs,
        has_event_ids=generation.grace_seconds > 0,
    )
    return ParsedRequest(generation, view, options.stream)


def request_id_of(given: str | None, prefix: str) -> str:
    if given is not None and not REQUEST_ID.fullmatch(given):
        raise invalid("request_id", "must be 1 to 128 letters, digits, hyphens or underscores")
    return given or prefix + secrets.token_hex(16)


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


def _with_budget(own: Reasoning, options: Options) -> Reasoning:
    own = msgspec.structs.replace(own, budget_message=options.reasoning_budget_message)
    for name in ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"):
        if (budget := getattr(options, name)) not in (None, -1):
            return msgspec.structs.replace(own, budget=budget, budget_param=name)
    return own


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
    text = text_of(prediction.content, "prediction.content")
    return Prediction(text) if text else None


def priority_of(priority: Any, service_tier: Any) -> Priority:
    """Reads the priority, also as vLLM's number (higher is later) or OpenAI's `flex` tier.
    Clients send other servers' values too, and those are ignored."""
    given = str(priority).lower()
    if priority is None:
        return "background" if service_tier == "flex" else "interactive"
    with suppress(ValueError):
        return "background" if given in ("background", "low") or float(given) > 0 else "interactive"
    return "interactive"
