"""Holds a reply to a grammar, with llguidance.

A grammar is over the reply's text. Its state is a function of the reply's tokens alone, so another
worker gets it back by going over them.
"""

import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, Future

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from common.messages import TAGS
from common.prefixes import common_length

Mask = NDArray[np.bool_]

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches
_TAG = re.compile(b"(%b)" % b"|".join(re.escape(tag.encode()) for tag in TAGS))
_LONGEST_RUN = 1024  # bytes; some native tokenizers crash on far longer words
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(ValueError):
    pass


class Constraint:
    """Every question is about the reply so far and then some `proposed` tokens."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._size = vocabulary_size
        self._ahead: list[int] = []  # what the matcher has consumed beyond the reply
        self._masks: dict[tuple[int, ...], Mask] = {}  # a drafter's are the target's too

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        self._go_to(())
        return self._matcher.is_stopped()

    def append(self, token: int) -> None:
        if self._ahead[:1] != [token]:
            self._go_to([token])
        del self._ahead[0]
        self._masks = {path[1:]: mask for path, mask in self._masks.items() if path[:1] == (token,)}

    def mask(self, proposed: Sequence[int]) -> Mask:
        """Which tokens may come next."""
        if (path := tuple(proposed)) not in self._masks:
            self._go_to(path)
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
            self._masks[path] = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        return self._masks[path]

    def forced(self, proposed: Sequence[int]) -> list[int]:
        self._go_to(proposed)
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def ends_after(self, proposed: Sequence[int]) -> bool:
        self._go_to(proposed)
        return self._matcher.is_stopped()

    def _go_to(self, proposed: Sequence[int]) -> None:
        path = list(proposed)
        if path != self._ahead:
            common = common_length(path, self._ahead)
            self._matcher.rollback(len(self._ahead) - common)
            self._matcher.consume_tokens(path[common:])
            self._ahead = path

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().partition("\n")[0][:300])


class Grammars:
    """Compiles grammars for one vocabulary, away from the decode loop."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        end_tokens: Collection[int],
        tokenize: Callable[[str], list[int]],
        executor: Executor,
    ) -> None:
        """`pieces` show the tags. `tokenize` must add no space, and need match no control token."""
        self._executor = executor
        self._size = len(pieces)
        self._tokenizer = None
        if ends := sorted(end_tokens):
            wrapper = TokenizerWrapper(_Tokenizer(pieces, ends, tokenize))
            self._tokenizer = LLTokenizer(wrapper, eos_token=ends)

    def compile(self, grammar: str, written: Sequence[int]) -> Future[Constraint]:
        return self._executor.submit(self._compile, grammar, written)

    def _compile(self, grammar: str, written: Sequence[int]) -> Constraint:
        if self._tokenizer is None:
            raise GrammarError("the model has no token that ends a reply")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.consume_tokens(list(written))
        constraint = Constraint(matcher, self._size)
        constraint.mask(())  # the first is the dearest, and shows any error
        return constraint


class _Tokenizer:
    """As llguidance wants one. Forced text thus gets the model's usual tokens."""

    bos_token_id = None

    def __init__(
        self, pieces: Sequence[bytes], ends: list[int], tokenize: Callable[[str], list[int]]
    ) -> None:
        self.eos_token_id = ends[0]
        self.tokens = [piece or b"%b<%d>" % (_SPECIAL, token) for token, piece in enumerate(pieces)]
        for token in ends:
            self.tokens[token] = b"%b<%d>" % (_SPECIAL, token)
        self._tokenize = tokenize
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens)}

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for part in _TAG.split(text):
            if _TAG.fullmatch(part) and part in self._by_piece:
                tokens.append(self._by_piece[part])
            else:
                for start in range(0, len(part), _LONGEST_RUN):
                    tokens += self._exactly(part[start : start + _LONGEST_RUN])
        return tokens

    def _exactly(self, run: bytes) -> list[int]:
        """A tokenizer may normalize its text, or reach a control token. Then it is spelt out."""
        tokens = self._tokenize(run.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == run:
            return tokens
        singles = (run[at : at + 1] for at in range(len(run)))
        return [self._by_piece[byte] for byte in singles if byte in self._by_piece]
