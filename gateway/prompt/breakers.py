"""Finds the tokens that spell DRY's sequence breakers, as llama.cpp does."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from common.errors import RequestError
from common.model_file.vocabulary import Vocabulary
from common.protocol.messages import Breaker

_LONGEST_BYTES, _LONGEST_TAIL = 40, 20  # of a breaker, as in llama.cpp; the rest is ignored
_MAX_HEADS = 2**17  # bounds the size of a job

_HeadsByTail = dict[tuple[int, ...], set[int]]


def find_breakers(texts: Iterable[str], vocabulary: Vocabulary) -> list[Breaker]:
    found: _HeadsByTail = defaultdict(set)
    for text in texts:
        cut = text.encode()[:_LONGEST_BYTES].decode(errors="ignore")
        for tail, heads in _spellings(cut, vocabulary).items() if cut else ():
            found[tail] |= heads
    if sum(map(len, found.values())) > _MAX_HEADS:
        message = f"`dry_sequence_breakers` can begin in more than {_MAX_HEADS:,} tokens."
        raise RequestError(message, param="dry_sequence_breakers")
    return [Breaker(sorted(heads), list(tail)) for tail, heads in found.items()]


@functools.lru_cache(maxsize=128)
def _spellings(text: str, vocabulary: Vocabulary) -> _HeadsByTail:
    """A head is a token that holds the whole text, or ends with its start. The tail is the rest."""
    whole, first = text.encode(), text[0].encode()
    pieces = _pieces(vocabulary)
    near = {token: piece for token, piece in enumerate(pieces) if first in piece}
    found: _HeadsByTail = defaultdict(set)
    found[()] = {token for token, piece in near.items() if whole in piece}
    for split in range(1, len(text)):
        start = text[:split].encode()
        if heads := {token for token, piece in near.items() if piece.endswith(start)} - found[()]:
            tail = vocabulary.tokenize(text[split:], parse_control=False)
            found[tuple(tail[:_LONGEST_TAIL])] |= heads
    if not near:  # its first character takes several tokens
        tokens = vocabulary.tokenize(text, parse_control=False)
        tokens = tokens[1:] if tokens[1:] and pieces[tokens[0]] == b" " else tokens
        found[tuple(tokens[1:][:_LONGEST_TAIL])].update(tokens[:1])
    return {tail: heads for tail, heads in found.items() if heads}


@functools.cache
def _pieces(vocabulary: Vocabulary) -> list[bytes]:
    return [vocabulary.piece(token, shows_control=True) for token in range(vocabulary.size)]
