"""Turns a prompt into token ids, so that control tokens come from the chat template alone.

A marker is a token that structures a chat. Before rendering, the characters that markers begin
with are swapped for unused ones in the messages. Every marker in the rendered prompt is then the
template's own, whatever the template does to the text. The swap is undone for tokenizing.
"""

import itertools
import re
from collections.abc import Iterable
from functools import cached_property

from gguf import TokenType

from common.card import ModelCard
from common.errors import RequestError
from common.gguf_header import PREPEND_SCHEME_KEY, GgufHeader
from common.vocabulary import Vocabulary
from gateway.prompt.template import ChatTemplate
from gateway.request import ChatPrompt, Prediction, Prompt, Text, too_long

_PRIVATE_USE = range(0xF0000, 0x10FFFE)
_CHARACTERS_A_TOKEN = 16  # more than any ordinary text averages
_SPACE = " \t\n\v\f\r"


class PromptEncoder:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        header = GgufHeader.from_bytes(card.header)
        self._texts: list[str] = header.get("tokenizer.ggml.tokens", [])
        self._longest_token = max(map(len, self._texts), default=1)

        # Some models mark turns with user-defined tokens, which llama.cpp matches in any text.
        # Those that the template uses are loaded as control tokens.
        types = header.get("tokenizer.ggml.token_type", [])
        tags = [
            token
            for token, kind in enumerate(types)
            if kind == TokenType.USER_DEFINED and _is_tag(self._texts[token], card.chat_template)
        ]
        for token in tags:
            types[token] = TokenType.CONTROL
        if tags:
            header = header.with_value("tokenizer.ggml.token_type", types)
        # llama.cpp's SentencePiece puts a space after every marker, whatever the scheme says.
        self._has_one_leading_space = header.get(PREPEND_SCHEME_KEY) == "first"
        if self._has_one_leading_space:
            header = header.with_value("tokenizer.ggml.add_space_prefix", False)
            header = header.with_value(PREPEND_SCHEME_KEY, "never")
        self._vocabulary = vocabulary = Vocabulary(header)

        self._markers = {
            vocabulary.text(token): token
            for token in range(vocabulary.size)
            if vocabulary.is_control(token) and vocabulary.text(token).strip()
        }
        self._marker_ids = frozenset(self._markers.values())
        self._any_marker = _any_of(self._markers)
        self._openers = sorted({text.lstrip()[0] for text in self._markers})
        # A model writes tags such as </think> as text, and gets them back in its earlier replies.
        self._any_own_tag = _any_of(
            self._texts[token] for token in tags if token not in vocabulary.end_tokens
        )

    def encode(self, text: Text) -> list[int]:
        if isinstance(text, Prediction):
            # It is only a hint, so one that is longer than any reply is cut and not refused.
            limit = self._card.context_limit
            return self._tokenize_as_text(text.text[: limit * _CHARACTERS_A_TOKEN])[:limit]
        return self._encode_prompt(text)

    def _encode_prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, ChatPrompt):
            masks = self._masks_for(prompt.messages)
            text = self._template.render([self._masked(m, masks) for m in prompt.messages])
            self._refuse_hopeless(prompt, text)
            unmasks = {ord(mask): chr(code) for code, mask in masks.items()}
            tokens = self._tokenize_chat(self._with_leading_space(text), unmasks)
        else:
            self._refuse_hopeless(prompt, prompt.text)
            tokens = self._vocabulary.tokenize(
                self._with_leading_space(prompt.text), parse_control=True
            )
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._card.chat_template:
            raise RequestError(
                f"{self._card.name} has no chat template. Use /v1/completions.", param="messages"
            )
        bos, eos = (
            "" if token is None else self._vocabulary.text(token)
            for token in (self._vocabulary.bos, self._vocabulary.eos)
        )
        return ChatTemplate(self._card.chat_template, bos, eos)

    def _with_leading_space(self, text: str) -> str:
        needs_one = text[:1] not in ("", " ", "\u2581") and not self._any_marker.match(text)
        return f" {text}" if self._has_one_leading_space and needs_one else text

    def _refuse_hopeless(self, prompt: Prompt, text: str) -> None:
        """Megabytes of text would take seconds to count exactly."""
        if (least := len(text) // self._longest_token) > self._card.context_limit:
            raise too_long(prompt, f"at least {least}", self._card.context_limit)

    def _masks_for(self, messages: list[dict[str, str]]) -> dict[int, str]:
        texts = (text for message in messages for text in message.values())
        used = set(self._card.chat_template or "").union(*texts)
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in used)
        masks = list(itertools.islice(unused, len(self._openers)))
        if len(masks) < len(self._openers):
            raise RequestError("The messages use every private-use character.", param="messages")
        return dict(zip(map(ord, self._openers), masks, strict=True))

    def _masked(self, message: dict[str, str], masks: dict[int, str]) -> dict[str, str]:
        masked = {key: text.translate(masks) for key, text in message.items()}
        masked["role"] = message["role"]
        if message["role"] == "assistant":
            # Templates look into earlier replies, to cut reasoning for one. So only markers
            # that a model cannot have written as text are masked there.
            masked["content"] = self._any_marker.sub(
                lambda m: m[0] if self._any_own_tag.fullmatch(m[0]) else m[0].translate(masks),
                message["content"],
            )
        return masked

    def _tokenize_chat(self, text: str, unmasks: dict[int, str]) -> list[int]:
        """Ordinarily this is one call on the whole prompt, and so gives the reference ids. Only a
        run between two markers in which someone typed a marker is tokenized apart."""
        tokens: list[int] = []
        trusted = ""
        parts = ["", *self._any_marker.split(text), ""]
        for before, masked, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            run = masked.translate(unmasks)
            trusted += before
            if self._any_marker.search(run):
                tokens += self._vocabulary.tokenize(trusted, parse_control=True)
                tokens += self._tokenize_as_text(self._trimmed(before, run, after))
                trusted = ""
            else:
                trusted += run
        return tokens + self._vocabulary.tokenize(trusted, parse_control=True)

    def _trimmed(self, before: str, run: str, after: str) -> str:
        if before and self._vocabulary.swallows_space_after(self._markers[before]):
            run = run.lstrip(_SPACE)
        if after and self._vocabulary.swallows_space_before(self._markers[after]):
            run = run.rstrip(_SPACE)
        return run

    def _tokenize_as_text(self, run: str) -> list[int]:
        tokens = []
        for token in self._vocabulary.tokenize(run, parse_control=False):
            text = self._texts[token]
            # SentencePiece can reach a marker by merging its characters. Then it is spelled out.
            if token in self._marker_ids and text in run and all(c in self._by_char for c in text):
                tokens += [self._by_char[character] for character in text]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _by_char(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self._texts) if len(text) == 1}


def _is_tag(text: str, template: str | None) -> bool:
    """Whether a user-defined token structures a chat, as opposed to a run of spaces, say."""
    is_bracketed = len(text) > 2 and text[0] in "<[" and text[-1] in ">]"
    # A template may also put a tag together from a role: '<|' + role + '|>'.
    return is_bracketed and (text in (template or "") or text.startswith("<|"))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts at each place, as its only group."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
