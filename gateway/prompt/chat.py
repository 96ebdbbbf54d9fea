"""Renders a chat with one model's templates, and says how to parse the reply."""

from collections.abc import Collection, Container
from functools import cached_property
from typing import Any, NamedTuple

from common.errors import RequestError
from common.protocol.card import ModelCard
from gateway.output.formats import HERMES, ChatFormat
from gateway.output.parser import ReplyParser
from gateway.output.syntax import Syntax
from gateway.output.writer import write_calls
from gateway.prompt import tool_prompts
from gateway.prompt.habits import ANSWER, KEY, QUESTION, THOUGHT, VALUE, find_habits, reply
from gateway.prompt.inference import infer_format
from gateway.prompt.template import ChatTemplate
from gateway.prompt.tidy import Tidier
from gateway.request import TemplateMessage


class Chat(NamedTuple):
    messages: list[TemplateMessage]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


class Tokens(NamedTuple):
    """What rendering needs of a vocabulary, as text."""

    bos: str
    eos: str
    all: Container[str] = ()
    ends: Collection[str] = ()  # those that end a reply


class ChatRenderers:
    """A model's renderers. Some models have a second template, for chats with tools."""

    def __init__(self, card: ModelCard, tokens: Tokens) -> None:
        self._sources = [source for source in (card.chat_template, card.tool_template) if source]
        self._tokens = tokens
        if not self._sources:
            raise RequestError(
                f"{card.name} has no chat template. Use /v1/completions.", param="messages"
            )

    @cached_property
    def plain(self) -> "ChatRenderer":
        return ChatRenderer(self._sources[0], self._tokens)

    @cached_property
    def for_tools(self) -> "ChatRenderer":
        return ChatRenderer(self._sources[1], self._tokens) if self._sources[1:] else self.plain

    def for_chat(self, messages: list[TemplateMessage], *, has_tools: bool) -> "ChatRenderer":
        has_calls = any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        return self.for_tools if has_tools or has_calls else self.plain


class ChatRenderer:
    def __init__(self, source: str, tokens: Tokens) -> None:
        self._template = ChatTemplate(source, tokens.bos, tokens.eos)
        self.habits = find_habits(self._template)
        self._tidiers = {each: Tidier(self.habits, has_tools=each) for each in (False, True)}
        self._inferred = infer_format(self.habits, tokens.all, tokens.ends)
        self.format: ChatFormat = self._inferred.format

    @property
    def description(self) -> str:
        """Names the format, and shows its markers."""
        format = self.format
        call = write_calls(format.calls, [{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
        reasoning = f", reasoning as {'...'.join(format.reasoning)}" if format.reasoning else ""
        return f"{format.name}, with calls as {call.strip()}{reasoning}".replace("\n", "\\n")

    def render(self, chat: Chat, sentinel: str | None) -> tuple[str, Syntax]:
        """Renders a chat. A `sentinel`, any unused character, leaves the last message open."""
        try:
            return self._render(self._prepared(chat, lists_tools=self.habits.shows_tools), sentinel)
        except RequestError:
            if not (chat.tools and self.habits.shows_tools):
                raise
        # Some templates fail on a schema that they did not expect, and agents send all kinds.
        return self._render(self._prepared(chat, lists_tools=False), sentinel)

    def without_markers(self, message: TemplateMessage) -> TemplateMessage:
        """Takes apart an earlier reply that has its channels in its content, as with
        `reasoning_format` none. Templates do that themselves only for tags such as `<think>`."""
        format = self.format
        if not format.content or message["role"] != "assistant":
            return message
        labels = [*(format.reasoning or ())[:1], *format.content.openings]
        if not any(label in message["content"] for label in labels if not label.strip().isalnum()):
            return message
        parser = ReplyParser(Syntax(reasoning=format.reasoning, content=format.content))
        pieces = parser.add(message["content"], is_last=True)
        thought, text = (
            "".join(p.text for p in pieces if p.kind == k) for k in ("reasoning", "content")
        )
        return ({"reasoning_content": thought} if thought else {}) | message | {"content": text}

    @cached_property
    def _takes_reasoning_as_text(self) -> bool:
        """Whether the template has no field for reasoning, keeps it in the content of an earlier
        step, and adds no markers of its own."""
        habits, reasoning = self.habits, self.format.reasoning
        if habits.reasoning_field or not reasoning or self.format.content:
            return False
        own = habits.sample(reply(ANSWER, {KEY: VALUE})).partition(QUESTION)[2]
        has_room = habits.takes_text_with_calls and reasoning[1] not in own
        result = {"role": "user", "content": "<tool_response>\nDone\n</tool_response>"}
        earlier = habits.sample(reply(THOUGHT.join(reasoning) + ANSWER), result, reply(ANSWER))
        return THOUGHT in earlier and (has_room or not self._inferred.is_native)

    def _prepared(self, chat: Chat, *, lists_tools: bool) -> Chat:
        """Writes into the messages whatever the template does not render, and tidies them."""
        habits, format, messages = self.habits, self.format, chat.messages
        _, is_native, is_generic = self._inferred
        if format.reasoning and self._takes_reasoning_as_text:
            messages = tool_prompts.with_reasoning_as_text(messages, *format.reasoning)
        if not is_native:
            messages = tool_prompts.with_calls_as_text(messages, format.calls)
        if not habits.shows_results or (not is_native and format.calls == HERMES):
            messages = tool_prompts.with_results_as_text(messages, is_generic=is_generic)
        if chat.tools and (is_generic or not lists_tools):
            unlisted = [] if lists_tools else chat.tools
            messages = tool_prompts.with_instructions(messages, format.calls, unlisted)
        has_tools = bool(chat.tools and lists_tools) or any("tool_calls" in m for m in messages)
        messages = habits.adapted(self._tidiers[has_tools].tidied(messages))
        return Chat(messages, chat.tools if lists_tools else [], chat.variables)

    def _render(self, chat: Chat, sentinel: str | None) -> tuple[str, Syntax]:
        def render(messages: list[TemplateMessage], *, opens_reply: bool) -> str:
            variables = chat.variables | {"add_generation_prompt": opens_reply}
            return template.render(messages, tools=chat.tools or template.no_tools, **variables)

        template, reasoning, content = self._template, self.format.reasoning, self.format.content
        if sentinel is None:
            text = render(chat.messages, opens_reply=True)
            return text, self._syntax_after(text)
        *earlier, last = chat.messages
        if reasoning and (thought := _open_reasoning(last, *reasoning)) is not None:
            text = render(earlier, opens_reply=True)
            gap = "" if content else "\n"
            opening = "" if self._syntax_after(text).is_reasoning else reasoning[0] + gap
            syntax = Syntax(reasoning=reasoning, is_reasoning=True, content=content)
            return text + opening + thought, syntax
        whole = render(
            [*earlier, last | {"content": last["content"] + sentinel}], opens_reply=False
        )
        if sentinel not in whole:
            problem = "leaves out the last message, which is to be continued"
            raise RequestError(f"The model's chat template {problem}.", param="messages")
        return whole.partition(sentinel)[0], Syntax(content=content, is_answering=bool(content))

    def _syntax_after(self, prompt: str) -> Syntax:
        """Says from a prompt's end which part of a reply comes first."""
        format, prompt = self.format, prompt.rstrip()
        content, reasoning = format.content, format.reasoning
        if content and prompt.endswith(content.openings):
            return Syntax(content=content, is_answering=True)
        if reasoning is None:
            return Syntax(content=content)
        opening, closing = reasoning
        # With channels, the marker that closes reasoning also begins every reply.
        is_closed = prompt.endswith(opening + closing if content else closing)
        if is_closed and not format.reopens_reasoning:
            return Syntax(content=content)
        return Syntax(reasoning=reasoning, is_reasoning=prompt.endswith(opening), content=content)


def _open_reasoning(message: TemplateMessage, opening: str, closing: str) -> str | None:
    """Returns a message's reasoning if it is unfinished, and else None."""
    content: str = message["content"]
    if not content:
        return message.get("reasoning_content", "")  # type: ignore[no-any-return]
    is_open = content.lstrip().startswith(opening) and closing not in content
    return content.lstrip().removeprefix(opening).lstrip("\n") if is_open else None
