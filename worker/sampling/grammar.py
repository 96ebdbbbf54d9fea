"""Constrains a reply to a grammar, with llguidance.

The grammar's state depends only on the reply's tokens, so after a failover it is rebuilt from them.
"""

import functools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from common.protocol.messages import TAGS
from worker.kv.token_lists import common_length

Mask = NDArray[np.bool_]
_Tags = tuple[tuple[int, str], ...]

_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches
_LONGEST_RUN = 1024  # bytes; some native tokenizers crash on far longer words
_LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
# Matching blocks the whole batch, and an ambiguous grammar gets slower with each token. So a
# grammar has a budget of CPU time for each token, and fails once it is too far over it in total.
_SECONDS_PER_TOKEN, _MAX_OVERTIME = 0.02, 0.5
_TOO_SLOW = "it takes too long to follow, as one that is ambiguous does"
# Plain words for llguidance's errors, by a part of their text.
_CAUSES = {
    "NoExtensionBias": "it allows none of the model's tokens at this point",
    "ff_tokens": "it forces too long a text, as a rule that never ends does",
}


class GrammarError(ValueError):
    pass


class Constraint:
    """One reply's grammar state. Queries look past the reply by the `proposed` draft tokens."""

    def __init__(self, matcher: LLMatcher, written: Sequence[int], vocabulary_size: int) -> None:
        """Raises `GrammarError` if the grammar cannot be followed, and so do the queries."""
        self.allows_drafts = True  # false once matching has failed or become slow
        self._initial = matcher
        self._size = vocabulary_size
        self._reply = list(written)
        # By draft, so that verification reuses the masks that drafting computed.
        self._masks: dict[tuple[int, ...], Mask] = {}
        self._error: str | None = None  # set if the reply itself, not a draft, has failed
        self._overtime = 0.0
        self._ahead: list[int] = []  # what the matcher has consumed beyond the reply
        self._rebuild_matcher()
        self.mask(())  # the first mask is the slowest, so it is made off the decode loop
        self._overtime, self.allows_drafts = 0.0, True

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more. An error is left to the next `mask`."""
        try:
            return self.ends_after(())
        except GrammarError:
            return False

    def append(self, token: int) -> None:
        try:
            with self._matcher_after(self._ahead if self._ahead[:1] == [token] else [token]):
                self._reply.append(self._ahead.pop(0))
        except GrammarError as error:
            self._error = str(error)
        self._masks = {path[1:]: mask for path, mask in self._masks.items() if path[:1] == (token,)}
        self._overtime = max(self._overtime - _SECONDS_PER_TOKEN, 0.0)
        if self._overtime > _MAX_OVERTIME:
            self._error = _TOO_SLOW

    def mask(self, proposed: Sequence[int]) -> Mask:
        """Which tokens may come next."""
        if (path := tuple(proposed)) not in self._masks or self._error:
            with self._matcher_after(path) as matcher:
                bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            self._masks[path] = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        return self._masks[path]

    def forced_tokens(self, proposed: Sequence[int]) -> list[int]:
        """The next tokens, as far as the grammar allows only one continuation."""
        with self._matcher_after(proposed) as matcher:
            return [] if matcher.is_stopped() else matcher.compute_ff_tokens()

    def ends_after(self, proposed: Sequence[int]) -> bool:
        with self._matcher_after(proposed) as matcher:
            return matcher.is_stopped()

    @contextmanager
    def _matcher_after(self, proposed: Sequence[int]) -> Iterator[LLMatcher]:
        """Yields the matcher, advanced past the reply and `proposed`. A matcher never recovers from
        an error, so it is rebuilt after one, in case only the draft was at fault."""
        if self._error:
            raise GrammarError(self._error)
        start, path, matcher = time.thread_time(), list(proposed), self._matcher
        if path != self._ahead:
            common = common_length(path, self._ahead)
            matcher.rollback(len(self._ahead) - common)
            matcher.consume_tokens(path[common:])
            self._ahead = path
        yield matcher
        self._overtime += time.thread_time() - start
        self.allows_drafts &= self._overtime < _MAX_OVERTIME / 4 and not matcher.is_error()
        if matcher.is_error():
            self._rebuild_matcher()
            error = matcher.get_error().partition("\n")[0][:300]
            raise GrammarError(next((_CAUSES[part] for part in _CAUSES if part in error), error))

    def _rebuild_matcher(self) -> None:
        self._matcher = self._initial.deep_copy()
        self._matcher.consume_tokens(self._reply)
        self._ahead = []


class Grammars:
    """Compiles grammars for one vocabulary, away from the decode loop."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        end_tokens: Collection[int],
        tokenize: Callable[[str], list[int]],
        executor: Executor,
    ) -> None:
        """`pieces` include the text of `TAGS`. `tokenize` takes plain text, and adds no space."""
        self._executor = executor
        self._pieces, self._ends, self._tokenize = pieces, sorted(end_tokens), tokenize
        # A model's jobs all have the tags of its chat format, or none.
        self._tokenizer_with = functools.lru_cache(maxsize=4)(self._new_tokenizer)
        if self._ends:
            self._tokenizer_with(())

    def compile(
        self, grammar: str, written: Sequence[int], tags: Mapping[int, str] | None = None
    ) -> Future[Constraint]:
        """`tags` has the text of further control tokens, as in `Job.tags`."""
        return self._executor.submit(self._compile, grammar, written, tuple((tags or {}).items()))

    def _compile(self, grammar: str, written: Sequence[int], tags: _Tags) -> Constraint:
        if not self._ends:
            raise GrammarError("the model has no token that ends a reply")
        matcher = LLMatcher(self._tokenizer_with(tags), grammar, log_level=0, limits=_LIMITS)
        return Constraint(matcher, written, len(self._pieces))

    def _new_tokenizer(self, tags: _Tags) -> LLTokenizer:
        shown = {token: text.encode() for token, text in tags}
        pieces = [shown.get(token, piece) for token, piece in enumerate(self._pieces)]
        texts = [*(tag.encode() for tag in TAGS), *filter(None, shown.values())]
        wrapper = TokenizerWrapper(_Tokenizer(pieces, self._ends, self._tokenize, texts))
        return LLTokenizer(wrapper, eos_token=self._ends)


class _Tokenizer:
    """Adapts the model's tokenizer to llguidance, so that forced text gets its usual tokens."""

    bos_token_id = None

    def __init__(
        self,
        pieces: Sequence[bytes],
        ends: list[int],
        tokenize: Callable[[str], list[int]],
        tags: list[bytes],
    ) -> None:
        longest_first = sorted(tags, key=len, reverse=True)
        self._tag = re.compile(b"(%b)" % b"|".join(map(re.escape, longest_first)))
        self.eos_token_id = ends[0]
        self.tokens = [piece or b"%b<%d>" % (_SPECIAL, token) for token, piece in enumerate(pieces)]
        for token in ends:
            self.tokens[token] = b"%b<%d>" % (_SPECIAL, token)
        self._tokenize = tokenize
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens)}

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for part in self._tag.split(text):
            if self._tag.fullmatch(part) and part in self._by_piece:
                tokens.append(self._by_piece[part])
            else:
                for start in range(0, len(part), _LONGEST_RUN):
                    tokens += self._tokenize_exactly(part[start : start + _LONGEST_RUN])
        return tokens

    def _tokenize_exactly(self, run: bytes) -> list[int]:
        """Tokenizes `run`, byte by byte if the tokenizer normalizes it or finds a control token."""
        tokens = self._tokenize(run.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == run:
            return tokens
        singles = (run[at : at + 1] for at in range(len(run)))
        return [self._by_piece[byte] for byte in singles if byte in self._by_piece]
