"""Turns a prompt into token ids, so that control tokens come from the chat template alone.

Before rendering, the characters that control tokens begin with are masked in the messages: swapped
for unused ones. Every control token in the rendered prompt is then the template's own, whatever the
template does to the text. The masks are undone for tokenizing. An image's marker becomes one
unused character too, at which the rendered prompt is cut.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from gguf import TokenType

from common.errors import RequestError
from common.model_file.gguf_header import PREPEND_SCHEME_KEY, GgufHeader
from common.model_file.vocabulary import Vocabulary
from common.protocol.card import COMPLETION, ModelCard
from common.protocol.messages import TAGS
from gateway.attachments import MEDIA_MARKER, with_replacements
from gateway.output.formats import ChatFormat
from gateway.output.syntax import Syntax
from gateway.prompt.chat import Chat, ChatRenderer, ChatRenderers, Tokens
from gateway.prompt.image_places import Places, SplitText, cut_at_images, join_at_images
from gateway.prompt.infill import infill_tokens
from gateway.request import (
    ChatPrompt,
    InfillPrompt,
    Inputs,
    Prediction,
    Prompt,
    RawPrompt,
    TemplateMessage,
    check_ability,
    no_such_token,
    too_long,
)

_PRIVATE_USE = range(0xF0000, 0x10FFFE)
_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text averages
_BRACKETS = "<>[]\uff5c"  # MiniMax turns them outwards, and DeepSeek has a wide bar
_SPACE = " \t\n\v\f\r"


class PromptEncoder:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self._templates = (card.chat_template or "") + (card.tool_template or "")
        header = GgufHeader.from_bytes(card.header)
        self._texts: list[str] = header.get("tokenizer.ggml.tokens", [])
        self._longest_token = max(map(len, self._texts), default=1)

        # Some models mark turns with user-defined tokens, which llama.cpp matches in any text.
        # Those that the template uses are loaded as control tokens.
        types = header.get("tokenizer.ggml.token_type", [])
        tags = [
            token
            for token, kind in enumerate(types)
            if kind == TokenType.USER_DEFINED and _is_tag(self._texts[token], self._templates)
        ]
        for token in tags:
            types[token] = TokenType.CONTROL
        if tags:
            header = header.with_value("tokenizer.ggml.token_type", types)
        # llama.cpp's SentencePiece puts a space after every control token, in any scheme.
        self._has_one_leading_space = header.get(PREPEND_SCHEME_KEY) == "first"
        if self._has_one_leading_space:
            header = header.without_leading_space()
        self.vocabulary = vocabulary = Vocabulary(header)

        # llama.cpp makes some control tokens user-defined by their text, such as gpt-oss's.
        declared = {token for token, kind in enumerate(types) if kind == TokenType.CONTROL}
        self._controls = {
            vocabulary.text(token): token
            for token in range(vocabulary.size)
            if (token in declared or vocabulary.is_control(token))
            and vocabulary.text(token).strip()
        }
        self._user_defined = frozenset(tags)
        self._tags: dict[ChatFormat, dict[int, str]] = {}
        self._control_ids = frozenset(self._controls.values())
        self._any_control = _any_of(self._controls)
        self._openers = sorted({text.lstrip()[0] for text in self._controls})
        # A model writes tags such as </think> as text, and gets them back in its earlier replies.
        self._any_own_tag = _any_of(
            self._texts[token] for token in tags if token not in vocabulary.end_tokens
        )

    @cached_property
    def renderers(self) -> ChatRenderers:
        check_ability(self.card.name, self.card.abilities, COMPLETION)
        bos, eos = (
            "" if token is None else self.vocabulary.text(token)
            for token in (self.vocabulary.bos, self.vocabulary.eos)
        )
        ends = [self.vocabulary.text(token) for token in self.vocabulary.end_tokens]
        return ChatRenderers(self.card, Tokens(bos, eos, set(self._texts), ends))

    def renderer_for(self, prompt: ChatPrompt) -> ChatRenderer:
        return self.renderers.for_chat(prompt.messages, has_tools=prompt.tools is not None)

    def tags_of(self, format: ChatFormat) -> dict[int, str]:
        """Returns the tokens in a format's markers that a worker must be told to show as text."""
        if format not in self._tags:
            markers, vocabulary = "\n".join(format.markers), self.vocabulary
            shown = self._user_defined | vocabulary.end_tokens
            self._tags[format] = {
                token: text
                for text, token in self._controls.items()
                if text in markers
                and not (text in TAGS or token in shown or vocabulary.piece(token))
            }
        return self._tags[format]

    def encode(self, text: Prompt | Prediction) -> list[int]:
        assert not isinstance(text, Inputs)
        limit = self.card.context_limit
        match text:
            case ChatPrompt():
                return self.encode_chat(text)[0]
            case Prediction():
                # A prediction is only a hint, so one that is too long is cut, and not refused.
                return self._tokenize_as_text(text.text[: limit * _CHARACTERS_PER_TOKEN])[:limit]
            case InfillPrompt():
                self._refuse_huge(text, text.prefix + text.typed + text.suffix)
                room = limit - min(text.reply_tokens, limit // 2) - self.vocabulary.adds_bos
                fim = self.vocabulary.fim
                return self.with_bos(infill_tokens(text, fim, self._tokenize_as_text, room))
        parts: list[str | int] = [text.text] if isinstance(text, RawPrompt) else text.parts
        self._refuse_huge(text, "".join(part for part in parts if isinstance(part, str)))
        tokens = self.tokenize(parts, "prompt", parses_control=True)
        # A prompt that begins with a token id gets no BOS: its author chose the first token.
        return self.with_bos(tokens) if parts and isinstance(parts[0], str) else tokens

    def encode_chat(self, prompt: ChatPrompt) -> tuple[list[int], Syntax, Places]:
        (texts, images), unmasks, syntax = self._render(prompt)
        self._refuse_huge(prompt, "".join(texts))
        first = self.with_bos(self._tokenize_chat(self._with_leading_space(texts[0]), unmasks))
        others = [self._tokenize_chat(text, unmasks) for text in texts[1:]]
        tokens, places = join_at_images([first, *others], images)
        return tokens, syntax, places

    def encode_with_images(self, prompt: RawPrompt) -> tuple[list[int], Places]:
        self._refuse_huge(prompt, prompt.text)
        texts, images = cut_at_images(prompt.text, {each.marker: each for each in prompt.images})
        others = [self.vocabulary.tokenize(text, parse_control=True) for text in texts[1:]]
        return join_at_images([self.encode(RawPrompt(texts[0])), *others], images)

    def encode_reply(self, text: str, markers: str) -> list[int]:
        """Returns the tokens with which a reply would go on with plain text, and then markers."""
        tokens = self._tokenize_as_text(text) if text else []
        return tokens + self._exact_vocabulary.tokenize(markers, parse_control=True)

    def encode_plain(self, text: str) -> list[int]:
        """Tokenizes a whole text, with no special tokens in it or around it."""
        return self._tokenize_as_text(self._with_leading_space(text))

    def encode_filled(self, template: str, texts: dict[str, str]) -> list[int]:
        """Tokenizes a template in which {NAME} stands for a user's text of that name."""
        _, masks = self._masks_for(Chat([], [], texts), spare=0)
        masked = _translated(texts, masks)
        text = re.sub(r"\{(\w+)}", lambda name: masked.get(name[1], name[0]), template)
        unmasks = {ord(mask): chr(code) for code, mask in masks.items()}
        return self._tokenize_chat(self._with_leading_space(text), unmasks)

    def render(self, prompt: ChatPrompt) -> str:
        (texts, _), unmasks, _ = self._render(prompt)
        return MEDIA_MARKER.join(texts).translate(unmasks)

    def tokenize(
        self, parts: Sequence[str | int], param: str, *, parses_control: bool
    ) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, str):
                text = part if tokens else self._with_leading_space(part)
                tokens += self.vocabulary.tokenize(text, parse_control=parses_control)
            elif 0 <= part < self.vocabulary.size:
                tokens.append(part)
            else:
                raise no_such_token(param, part, self.vocabulary.size)
        return tokens

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self.vocabulary.bos
        lacks_it = self.vocabulary.adds_bos and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_it and bos is not None else tokens

    def _render(self, prompt: ChatPrompt) -> tuple[SplitText, dict[int, str], Syntax]:
        """Returns the masked text, the table that unmasks it, and the reply's syntax."""
        offered = prompt.tools.all if prompt.tools else []
        tools = [tool.definition for tool in offered if not tool.is_deferred]
        renderer = self.renderer_for(prompt)
        messages = [_with_parsed_arguments(renderer.without_markers(m)) for m in prompt.messages]
        chat = Chat(messages, tools, prompt.variables)
        (sentinel, *spare), masks = self._masks_for(chat, 1 + len(prompt.images))
        images = dict(zip(spare, prompt.images, strict=True))
        if shorter := {image.marker: character for character, image in images.items()}:
            messages = [m | {"content": with_replacements(m["content"], shorter)} for m in messages]
        messages = [self._masked(message, masks) for message in messages]
        chat = Chat(messages, _translated(tools, masks), _translated(prompt.variables, masks))
        text, syntax = renderer.render(chat, sentinel if prompt.is_continued else None)
        for mask in (*masks.values(), *images):  # a template's `tojson` or `string` may escape it
            text = text.replace(json.dumps(mask)[1:-1], mask).replace(repr(mask)[1:-1], mask)
        unmasks = {ord(mask): chr(code) for code, mask in masks.items()}
        return cut_at_images(text, images), unmasks, syntax

    def _with_leading_space(self, text: str) -> str:
        needs_one = text[:1] not in ("", " ", "\u2581") and not self._any_control.match(text)
        return f" {text}" if self._has_one_leading_space and needs_one else text

    def _refuse_huge(self, prompt: Prompt, text: str) -> None:
        """Refuses a text that cannot fit, before megabytes of it take seconds to tokenize."""
        if (least := len(text) // self._longest_token) > self.card.context_limit:
            raise too_long(prompt, f"at least {least}", self.card.context_limit)

    def _masks_for(self, chat: Chat, spare: int) -> tuple[list[str], dict[int, str]]:
        """Picks unused characters: `spare` ones, and a mask for each start of a control token."""
        used = set(self._templates).union(json.dumps(chat, ensure_ascii=False))
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in used)
        masks = list(itertools.islice(unused, len(self._openers) + spare))
        if len(masks) < len(self._openers) + spare:
            raise RequestError("The messages use every private-use character.", param="messages")
        return masks[:spare], dict(zip(map(ord, self._openers), masks[spare:], strict=True))

    def _masked(self, message: TemplateMessage, masks: dict[int, str]) -> TemplateMessage:
        masked: TemplateMessage = {key: _translated(value, masks) for key, value in message.items()}
        masked["role"] = message["role"]
        if message["role"] == "assistant":
            # Templates look into earlier replies, for example to cut their reasoning. So only the
            # control tokens that a model cannot have written as text are masked there.
            masked["content"] = self._any_control.sub(
                lambda m: m[0] if self._any_own_tag.fullmatch(m[0]) else m[0].translate(masks),
                message["content"],
            )
        return masked

    def _tokenize_chat(self, text: str, unmasks: dict[int, str]) -> list[int]:
        """Tokenizes a masked prompt, ordinarily in one call, which gives the reference ids. Only a
        run of text in which someone typed a control token is tokenized apart, as plain text."""
        tokens: list[int] = []
        trusted = ""
        parts = ["", *self._any_control.split(text), ""]
        for before, masked, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            run = masked.translate(unmasks)
            trusted += before
            if self._any_control.search(run):
                tokens += self.vocabulary.tokenize(trusted, parse_control=True)
                tokens += self._tokenize_as_text(self._trimmed(before, run, after))
                trusted = ""
            else:
                trusted += run
        return tokens + self.vocabulary.tokenize(trusted, parse_control=True)

    def _trimmed(self, before: str, run: str, after: str) -> str:
        if before and self.vocabulary.swallows_space_after(self._controls[before]):
            run = run.lstrip(_SPACE)
        if after and self.vocabulary.swallows_space_before(self._controls[after]):
            run = run.rstrip(_SPACE)
        return run

    def _tokenize_as_text(self, run: str) -> list[int]:
        tokens = []
        for token in self.vocabulary.tokenize(run, parse_control=False):
            text = self._texts[token]
            # SentencePiece can merge characters into a control token, which is split up again.
            if token in self._control_ids and text in run and all(c in self._by_char for c in text):
                tokens += [self._by_char[character] for character in text]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _exact_vocabulary(self) -> Vocabulary:
        """The vocabulary without SentencePiece's leading spaces, which would break up a marker."""
        tokens = self.vocabulary.tokenize("a", parse_control=False)
        if b"".join(map(self.vocabulary.piece, tokens)) == b"a":
            return self.vocabulary
        return Vocabulary(GgufHeader.from_bytes(self.card.header).without_leading_space())

    @cached_property
    def _by_char(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self._texts) if len(text) == 1}


def _translated(value: Any, masks: dict[int, str]) -> Any:
    if isinstance(value, dict):
        return {key.translate(masks): _translated(each, masks) for key, each in value.items()}
    if isinstance(value, list):
        return [_translated(each, masks) for each in value]
    return value.translate(masks) if isinstance(value, str) else value


def _with_parsed_arguments(message: TemplateMessage) -> TemplateMessage:
    """Decodes calls' arguments, since templates want objects. Truncated ones stay text."""
    for call in message.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], str):
            with suppress(msgspec.DecodeError, RecursionError):
                call["function"]["arguments"] = msgspec.json.decode(arguments.strip() or "{}")
    return message


def _is_tag(text: str, template: str) -> bool:
    """Whether a user-defined token structures a chat, as opposed to a run of spaces, say."""
    is_bracketed = len(text) > 2 and text[0] in _BRACKETS and text[-1] in _BRACKETS
    # A template may also put a tag together from a role: '<|' + role + '|>'.
    return is_bracketed and (text in template or text.startswith("<|"))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts at each place, as its only group."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
