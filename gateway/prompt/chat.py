"""Renders a chat with one model's templates, and says how to parse the reply."""

from collections.abc import Container, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

from common.errors import RequestError
from common.protocol.card import ModelCard
from gateway.output.syntax import CallStyle, Syntax
from gateway.prompt import tool_prompts
from gateway.prompt.template import ChatTemplate
from gateway.request import TemplateMessage

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class Chat(NamedTuple):
    messages: list[TemplateMessage]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


class ChatFormat:
    def __init__(self, card: ModelCard, bos: str, eos: str, tokens: Container[str]) -> None:
        sources = [source for source in (card.chat_template, card.tool_template) if source]
        if not sources:
            raise RequestError(
                f"{card.name} has no chat template. Use /v1/completions.", param="messages"
            )
        self._sources, self._ends = sources, (bos, eos)
        self._plain = ChatTemplate(sources[0], bos, eos)
        known = (t for t in _REASONING_TAGS if t[1] in sources[0] or t[1] in tokens)
        # A model may have the tokens of both pairs, and its template then tells which it uses.
        self._reasoning = max(known, key=lambda tags: tags[1] in sources[0], default=None)

    @property
    def call_style(self) -> CallStyle:
        return self._native_style or "hermes"

    def render(self, chat: Chat, sentinel: str | None) -> tuple[str, Syntax]:
        """Renders a chat. A `sentinel`, any unused character, leaves the last message open."""
        if not (chat.tools or any(m["role"] == "tool" or "tool_calls" in m for m in chat.messages)):
            return self._render(self._plain, chat, sentinel)
        errors = []
        for template, attempt in self._attempts_with_tools(chat):
            try:
                return self._render(template, attempt, sentinel)
            except RequestError as error:
                errors.append(error)
        raise errors[0]

    def _render(
        self, template: ChatTemplate, chat: Chat, sentinel: str | None
    ) -> tuple[str, Syntax]:
        def render(messages: list[TemplateMessage], *, opens_reply: bool) -> str:
            variables = chat.variables | {"add_generation_prompt": opens_reply}
            return template.render(messages, tools=chat.tools or template.no_tools, **variables)

        if sentinel is None:
            text = render(chat.messages, opens_reply=True)
            return text, self._syntax_after(text)
        *earlier, last = chat.messages
        if self._reasoning and (thought := _open_reasoning(last, *self._reasoning)) is not None:
            text = render(earlier, opens_reply=True)
            opening = "" if self._syntax_after(text).is_reasoning else f"{self._reasoning[0]}\n"
            return text + opening + thought, Syntax(reasoning=self._reasoning, is_reasoning=True)
        whole = render(
            [*earlier, last | {"content": last["content"] + sentinel}], opens_reply=False
        )
        if sentinel not in whole:
            problem = "leaves out the last message, which is to be continued"
            raise RequestError(f"The model's chat template {problem}.", param="messages")
        return whole.partition(sentinel)[0], Syntax()

    def _syntax_after(self, prompt: str) -> Syntax:
        if self._reasoning is None or prompt.rstrip().endswith(self._reasoning[1]):
            return Syntax()
        is_open = prompt.rstrip().endswith(self._reasoning[0])
        return Syntax(reasoning=self._reasoning, is_reasoning=is_open)

    def _attempts_with_tools(self, chat: Chat) -> Iterator[tuple[ChatTemplate, Chat]]:
        """Yields fallbacks in order: agents send chats and schemas that many templates refuse."""
        normalized = partial(tool_prompts.normalized, has_system_role=self._has_system_role)
        if style := self._native_style:
            messages = tool_prompts.adapted(chat.messages, style)
            yield self._for_tools, chat._replace(messages=messages)
            yield self._for_tools, chat._replace(messages=normalized(messages))
        if self.call_style == "hermes":
            messages = normalized(tool_prompts.generic_format(chat.messages, chat.tools))
            yield self._plain, chat._replace(messages=messages, tools=[])

    @cached_property
    def _for_tools(self) -> ChatTemplate:
        return ChatTemplate(self._sources[1], *self._ends) if self._sources[1:] else self._plain

    @cached_property
    def _native_style(self) -> CallStyle | None:
        return tool_prompts.native_style(self._for_tools)

    @cached_property
    def _has_system_role(self) -> bool:
        return tool_prompts.takes_system_message(self._plain)


def _open_reasoning(message: TemplateMessage, opening: str, closing: str) -> str | None:
    """Returns a message's reasoning if it is unfinished, and else None."""
    content: str = message["content"]
    if not content:
        return message.get("reasoning_content", "")  # type: ignore[no-any-return]
    is_open = content.lstrip().startswith(opening) and closing not in content
    return content.lstrip().removeprefix(opening).lstrip("\n") if is_open else None
