"""Rewrites a JSON schema's `pattern` for llguidance, whose regular expressions cannot look ahead.

A rewritten pattern may be stricter than the original, and is never looser.
"""

import re
from itertools import accumulate

_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
_PLAIN_EMAIL = r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
# What pydantic writes for a Decimal: with no limit, with `decimal_places`, or with `max_digits`.
_PYDANTIC_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*")
    + r"(?:\\d\*\\\.\?\\d(?:\*|\{0,(?P<places>\d\d?)}0\*)\$"
    + r"|\(\?:\\d\{0,(?P<whole>\d\d?)}\$?\|\(\?=\[\\d\.]\{1,(?P<width>\d\d?)}0\*\$\)"
    + r"\\d\{0,(?P=whole)}\\\.\\d\{0,(?P<fraction>\d\d?)}0\*\$\))"
)

_CLASS = r"\[(?:\\.|\[:\w+:]|[^\\\]])*]"
_TOKEN = re.compile(rf"\\[pPxu]\{{\w+}}|\\.|{_CLASS}|\{{\d+(?:,\d*)?}}|.", re.DOTALL)
# JavaScript's and Python's spellings, in those of Rust.
_SPELLINGS = {"[^]": r"[\s\S]", "{": r"\{", "}": r"\}", r"\Z": "$"}
_ONE_CHARACTER = re.compile(rf"{_CLASS}|\\[dDsSwW\W]|[^\\.^$|()*+?{{]")


def enforceable(pattern: str) -> list[str]:
    """Returns patterns that a string must all match. A look-ahead at the start becomes a pattern of
    its own. What cannot be rewritten stays, for llguidance to refuse."""
    if pattern.startswith(_ZOD_EMAIL):
        return [_PLAIN_EMAIL]
    if decimal := _PYDANTIC_DECIMAL.fullmatch(pattern):
        return [_plain_decimal(decimal)]
    tokens = _TOKEN.findall(pattern)
    if "]" not in tokens:  # or else a class is written as Rust reads it, such as `[^]]`
        tokens = list(map(_respelt, tokens))
    conditions = []
    while tokens[:4] in (list("^(?="), list("^(?!")) and not _has_alternatives(tokens):
        end = next((at for at, depth in enumerate(_depths(tokens)) if at and not depth), 0)
        body = tokens[4:end]
        condition = f"^(?:{''.join(body)})" if tokens[3] == "=" else _negated(body)
        if not (end and condition) or "".join(tokens[end + 1 : end + 2]).startswith(tuple("*+?{")):
            break
        conditions.append(condition)
        tokens[1 : end + 1] = []
    return ["".join(tokens), *conditions]


def _respelt(token: str) -> str:
    if token.startswith("[") and token not in _SPELLINGS:  # in Rust, classes nest
        return "[" + re.sub(r"(\\.|\[:\w+:])|\[", lambda match: match[1] or r"\[", token[1:])
    return _SPELLINGS.get(token, token)


def _depths(tokens: list[str]) -> list[int]:
    """The number of open groups after each token."""
    return list(accumulate((token == "(") - (token == ")") for token in tokens))


def _has_alternatives(tokens: list[str]) -> bool:
    return ("|", 0) in zip(tokens, _depths(tokens), strict=True)


def _negated(body: list[str]) -> str | None:
    """A pattern for the strings that do not begin with a match of `body`, if that is simple."""
    match body[1:] if body[:1] == ["^"] else body:
        case ["$"]:
            return r"[\s\S]"
        case [only, "*", "$"] if _is_one_character(only):
            return _any_but(only)
        case [".", "*", banned] if _is_one_character(banned):
            return f"^{_any_but(banned)}*$"
        case [*start] if start and len(start) < 40 and all(map(_is_one_character, start)):
            ways = (
                f"{''.join(start[:at])}{_any_but(each)}[\\s\\S]*" for at, each in enumerate(start)
            )
            shorter = ("".join(start[:at]) for at in range(len(start)))
            return f"^(?:{'|'.join([*ways, *shorter])})$"
    return None


def _is_one_character(token: str) -> bool:
    return bool(_ONE_CHARACTER.fullmatch(token))


def _any_but(token: str) -> str:
    return f"[^{token if token[1:] else re.escape(token)}]"


def _plain_decimal(match: re.Match[str]) -> str:
    """The decimals within pydantic's limits, as people write them."""

    def fraction(places: int) -> str:
        return rf"(\.\d{{1,{places}}})?" if places > 0 else ""

    if match["whole"] is None:
        places = match["places"]
        return r"^[+-]?\d+" + (fraction(int(places)) if places else r"(\.\d+)?") + "$"
    digits, most = int(match["width"]) - 1, int(match["fraction"])
    forms = [
        (rf"\d{{{whole}}}" if whole else "0") + fraction(min(most, digits - whole))
        for whole in range(int(match["whole"]) + 1)
    ]
    return f"^[+-]?({'|'.join(forms)})$"
