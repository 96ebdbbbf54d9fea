"""Parses the bodies of OpenAI's chat and completion requests, with llama-server's extra fields."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gateway.dialects import chats, parts
from gateway.dialects.fields import invalid, parse, required
from gateway.dialects.options import (
    UNSUPPORTED,
    Choices,
    Options,
    ParsedRequest,
    TopLogprobs,
    parsed,
)
from gateway.dialects.prompts import Prompts, prompts_of
from gateway.dialects.sampling import Count
from gateway.dialects.shared_json import FINGERPRINT
from gateway.generation.reply import View
from gateway.reasoning import Reasoning, ReasoningFormat
from gateway.request import ChatPrompt, InfillPrompt, Prompt, RawPrompt, TemplateMessage

_UNSUPPORTED_IN_COMPLETIONS = {name: UNSUPPORTED[name] for name in UNSUPPORTED if name != "echo"}
_UNSUPPORTED_IN_COMPLETIONS["tools"] = ([],)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: Annotated[str, Meta(examples=list(chats.ROLES))]
    content: parts.Parts = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the name that vLLM, Ollama and OpenRouter use for the same
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Any = None


class ReasoningOptions(msgspec.Struct):
    """As OpenRouter takes them."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Count | None = None


class _OpenAiOptions(Options, kw_only=True):
    n: Choices = 1
    stream_options: StreamOptions | None = None
    response_format: chats.ResponseFormat | None = None
    n_probs: TopLogprobs = 0
    token_origins: bool = False


class ChatBody(_OpenAiOptions, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    tools: list[chats.FunctionTool] = []
    tool_choice: str | chats.ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool | TopLogprobs = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | bool = msgspec.field(default_factory=ReasoningOptions)
    thinking: chats.Thinking | bool | None = None
    reasoning_format: ReasoningFormat | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class CompletionBody(_OpenAiOptions, kw_only=True):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: TopLogprobs | bool = False


def parse_chat(body: dict[str, Any]) -> ParsedRequest:
    if "none" in (body.get("function_call"), body.get("tool_choice")):
        body = body | {"functions": None}
    given = parse(body, ChatBody, UNSUPPORTED | {"suffix": ("",)})
    prompt = chat_prompt(given)
    top = max(given.top_logprobs, given.n_probs, 0 if given.logprobs is True else given.logprobs)
    # The origins' texts must add up to the content, so reasoning and its tags stay in it.
    is_raw = given.token_origins and not prompt.tools and given.reasoning_format is None
    format = "none" if is_raw else given.reasoning_format
    return _parsed(
        given,
        [prompt],
        "chatcmpl-",
        "chat",
        logprobs=int(top) if top or given.logprobs else None,
        reasoning=replace(_budget(given), format=format, can_repeat=True),
    )


def parse_completion(body: dict[str, Any], form: str = "completion") -> ParsedRequest:
    given = parse(body, CompletionBody, _UNSUPPORTED_IN_COMPLETIONS)
    prompts = prompts_of(given.prompt)
    if (given.echo or given.suffix) and any(isinstance(p, RawPrompt) and p.images for p in prompts):
        raise invalid("echo" if given.echo else "suffix", "cannot be used with images")
    if given.suffix:
        if given.echo:
            raise invalid("echo", "cannot be used with `suffix`")
        if not all(isinstance(prompt, RawPrompt) for prompt in prompts):
            raise invalid("suffix", "needs a `prompt` of text")
        prompts = [InfillPrompt(p.text, given.suffix) for p in prompts if isinstance(p, RawPrompt)]
    # Here `logprobs: 0` asks for the chosen token's, and is not `false`.
    logprobs = (given.n_probs or None) if given.logprobs is False else int(given.logprobs)
    # Prefill yields a token in any case. With `max_tokens: 0`, it is not sent.
    limits = given.max_completion_tokens, given.max_tokens, given.n_predict
    is_silent = given.echo and next((each for each in limits if each is not None), None) == 0
    given = replace(given, max_completion_tokens=1) if is_silent else given
    request = _parsed(given, prompts, "cmpl-", form, logprobs=logprobs, echoes=given.echo)
    is_scored = request.generation.scores_prompt
    view = replace(request.view, is_silent=is_silent, has_prompt_logprobs=is_scored)
    return request._replace(view=view)


def chat_prompt(given: ChatBody) -> ChatPrompt:
    newest = parts.newest_question([message.role for message in given.messages])
    messages = [
        _message(message, f"messages[{index}]", is_newest=index == newest)
        for index, message in enumerate(given.messages)
    ]
    is_continued = chats.is_unfinished(messages)
    if given.continue_final_message is not None:
        is_continued &= given.continue_final_message
    elif given.add_generation_prompt:
        is_continued = False
    if given.continue_final_message and messages[-1]["role"] != "assistant":
        raise invalid("continue_final_message", "needs a last message of the assistant")
    if given.add_generation_prompt is False and messages[-1]["role"] != "assistant":
        raise invalid(
            "add_generation_prompt", "can be false only to continue a reply", "unsupported"
        )
    if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
        del messages[-1]
    messages, images = parts.split_images(messages)
    return ChatPrompt(
        messages,
        chats.openai_tools(given.tools, given.tool_choice, is_parallel=given.parallel_tool_calls),
        _variables(given),
        is_continued,
        images=images,
    )


def _variables(given: ChatBody) -> dict[str, Any]:
    options, thinking = given.reasoning, given.thinking
    options = ReasoningOptions(enabled=options) if isinstance(options, bool) else options
    is_on = thinking.is_on if isinstance(thinking, chats.Thinking) else thinking
    is_on = options.enabled if is_on is None else is_on
    effort = given.reasoning_effort or options.effort
    switch = {} if is_on is None else {"enable_thinking": is_on}
    return switch | chats.template_variables(given.chat_template_kwargs, effort)


def _budget(given: ChatBody) -> Reasoning:
    options, thinking = given.reasoning, given.thinking
    if isinstance(options, ReasoningOptions) and options.max_tokens not in (None, -1):
        return Reasoning(budget=options.max_tokens, budget_param="reasoning.max_tokens")
    return thinking.reasoning if isinstance(thinking, chats.Thinking) else Reasoning()


def _parsed(
    given: _OpenAiOptions, prompts: list[Prompt], id_prefix: str, form: str, **fields: Any
) -> ParsedRequest:
    include_usage = bool(given.stream_options and given.stream_options.include_usage)
    view = View(form=form, include_usage=include_usage, fingerprint=FINGERPRINT)
    format = chats.openai_format(given.response_format, "response_format")
    fields |= {"n": given.n, "token_origins": given.token_origins}
    return parsed(given, prompts, id_prefix, view, format, **fields)


def _message(message: ChatMessage, path: str, *, is_newest: bool) -> TemplateMessage:
    if message.role not in chats.ROLES:
        raise invalid(f"{path}.role", f"must be one of: {', '.join(chats.ROLES)}")
    if message.function_call:
        raise invalid(f"{path}.function_call", "is not supported: use `tool_calls`", "unsupported")
    if message.role not in ("assistant", "tool"):
        required(message.content, f"{path}.content")
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{path}.tool_calls", "is only for a message of the assistant")
    calls = [
        chats.call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()
    ]
    reasoning = message.reasoning if isinstance(message.reasoning, str) else None
    extras = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or reasoning or None,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
    }
    converted = chats.message(message.role, message.content, f"{path}.content", is_newest=is_newest)
    return converted | {key: value for key, value in extras.items() if value is not None}
