"""Tokenizes the texts that a model embeds, or a query with each document that it scores."""

from collections.abc import Callable
from itertools import chain

from common.errors import RequestError
from common.model_file.gguf_header import GgufHeader
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.tasks import Result, Tokenize
from gateway.request import Inputs

# No more of a text is tokenized than this many characters for each token of the context.
_CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS = 32, 2**18


class InputEncoder:
    def __init__(self, encoder: PromptEncoder) -> None:
        card = encoder.card
        self._encoder, self._template = encoder, card.chat_template
        self._limit = card.context_limit
        self._tokenize: Callable[[str], list[int]] = encoder.encode_plain
        header, vocabulary = GgufHeader.from_bytes(card.header), encoder.vocabulary
        first = [vocabulary.bos] * vocabulary.adds_bos
        last = [vocabulary.sep if vocabulary.eos is None else vocabulary.eos] * vocabulary.adds_eos
        between = last + [vocabulary.sep] * vocabulary.adds_sep
        family = header.get("tokenizer.ggml.model")
        if family == "t5" and first:  # XLM-RoBERTa, whose older files do not ask for the second
            between = last * 2
        elif family == "bert":
            from gateway.prompt.wordpiece import WordPieceTokenizer  # few models need its library

            self._tokenize = WordPieceTokenizer(header).tokenize
            first, between, last = [vocabulary.bos], [vocabulary.sep], [vocabulary.sep]
        self._first, self._between, self._last = (
            [token for token in tokens if token is not None] for tokens in (first, between, last)
        )

    def encode(self, inputs: Inputs) -> Result:
        """Returns the tokens of all inputs in one list, with each one's length."""
        head = self._first
        if inputs.query is not None and not self._template:
            head = head + self._tokenize(self._cut(inputs.query, "query", inputs)) + self._between
        encoded = []
        for index, item in enumerate(inputs.items, inputs.first_index):
            param = f"{inputs.param}[{index}]"
            if not isinstance(item, str):  # its author has chosen any special tokens
                tokens = self._encoder.tokenize(item, param, parses_control=False)
                encoded.append(self._fitted([], tokens, [], param, inputs))
            elif inputs.query is not None and self._template:
                encoded.append(self._filled(self._template, inputs.query, item, param, inputs))
            else:
                tokens = self._tokenize(self._cut(item, param, inputs))
                encoded.append(self._fitted(head, tokens, self._last, param, inputs))
        return Result(
            list(chain.from_iterable(encoded)),
            input_lengths=list(map(len, encoded)),
            query_length=0 if inputs.query is None or self._template else len(head),
        )

    def tokenize(self, task: Tokenize) -> list[int]:
        """Answers /tokenize with the tokens that embedding the text would use."""
        tokens: list[int] = []
        for part in task.parts:
            if isinstance(part, str):
                tokens += self._tokenize(part)
            else:
                tokens += self._encoder.tokenize([part], "content", parses_control=False)
        return self._first + tokens + self._last if task.adds_bos else tokens

    def _filled(
        self, template: str, query: str, document: str, param: str, inputs: Inputs
    ) -> list[int]:
        """Tokenizes a pair in one piece with its template, as the model was trained."""
        texts = {"query": self._cut(query, "query", inputs)}
        tokens = self._encoder.encode_filled(
            template, texts | {"document": self._cut(document, param, inputs)}
        )
        if len(tokens) <= self._limit and not inputs.truncates:
            return tokens
        head, tail = (
            len(self._encoder.encode_filled(part, texts))
            for part in template.split("{document}", 1)
        )
        end = max(len(tokens) - tail, head)
        return self._fitted(tokens[:head], tokens[head:end], tokens[end:], param, inputs)

    def _fitted(
        self, head: list[int], text: list[int], tail: list[int], param: str, inputs: Inputs
    ) -> list[int]:
        """Joins an input's tokens. Only its `text` may be shortened, and only on request."""
        around = len(head) + len(tail)
        if inputs.truncates and around < self._limit:
            room = min(self._limit, inputs.max_tokens or self._limit) - around
            text = text[: max(room, 1)][: inputs.max_text_tokens]
        tokens = head + text + tail
        if len(tokens) > self._limit:
            raise self._too_long(param, str(len(tokens)), inputs)
        if not tokens:
            raise RequestError(f"`{param}` has no tokens.", param=param)
        return tokens

    def _cut(self, text: str, param: str, inputs: Inputs) -> str:
        """Keeps megabytes that cannot fit from taking seconds to tokenize."""
        most = max(self._limit * _CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS)
        if len(text) > most and not inputs.truncates:
            if (count := len(self._tokenize(text[:most]))) > self._limit:
                raise self._too_long(param, f"at least {count}", inputs)
            return text
        return text[:most]

    def _too_long(self, param: str, count: str, inputs: Inputs) -> RequestError:
        subject = f"`{param}`" if inputs.query is None or param == "query" else None
        message = (
            f"{subject or f'With the query, `{param}`'} has {count} tokens, but the context holds "
            f"{self._limit}."
        )
        advice = "" if inputs.truncates else " Shorten it, or send `truncate: true`."
        return RequestError(message + advice, param=param, code="context_length_exceeded")
