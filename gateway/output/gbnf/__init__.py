"""Translates llama.cpp's GBNF into llguidance's Lark, so that both allow the same strings."""

import sys

from gateway.output.gbnf.lark import write_lark
from gateway.output.gbnf.lexemes import cut_into_lexemes
from gateway.output.gbnf.parser import Tokenizer, parse
from gateway.output.gbnf.recursion import inline_regular_rules

__all__ = ["Tokenizer", "to_lark"]

# llama.cpp takes 256 levels of groups, and each takes several frames here. At twice this limit,
# a chain of rules could be deep enough to overflow llguidance's stack.
_RECURSION_LIMIT = 2000


def to_lark(text: str, tokenizer: Tokenizer | None = None) -> str:
    """Raises `ValueError` for a bad grammar, and for one that names tokens without `tokenizer`."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        return write_lark(cut_into_lexemes(inline_regular_rules(parse(text, tokenizer))))
    except RecursionError:
        raise ValueError("its groups or rules are nested too deeply") from None
    finally:
        sys.setrecursionlimit(limit)
