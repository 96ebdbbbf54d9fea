"""Infers the markers of calls and arguments from how a template renders sample calls."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gateway.output.formats import CDATA, MISTRAL_LIST, Calls, Notation, Parameters
from gateway.output.markers import split_at_hole
from gateway.output.parser import ReplyParser
from gateway.output.syntax import Syntax
from gateway.prompt.habits import CALL_IDS, KEY, NAME, OTHER_KEY, VALUE
from gateway.prompt.overlap import TAG, common_end, common_start

# Returns what a model writes for a reply that has a call for each of the given arguments.
Written = Callable[..., str]

_NUMBER = 987654
_JSON = re.compile(rf'\{{(\s*)"{KEY}"(: ?)"{VALUE}"\s*\}}')
_ID = re.compile("|".join([*CALL_IDS, rf"\b(?!{_NUMBER})\d\b", r"\b(?=[a-f]*\d)[0-9a-f]{9}\b"]))


class _UnknownShapeError(Exception):
    pass


def infer_calls(written: Written, turn_end: str, *, may_be_several: bool) -> Calls | None:
    """Returns None if the calls have a shape that no declaration describes."""

    def sample(*arguments: dict[str, Any]) -> str:
        return _ID.sub("{id}", written(*arguments).replace(NAME, "{name}")).strip()

    one = sample({KEY: VALUE})
    two = sample({KEY: VALUE}, {KEY: VALUE}) if may_be_several else ""
    try:
        if match := _JSON.search(one):
            calls = _around(match[0], one, two)
            comma = "," if match[1] or match[2] == ":" else ", "
            notation = Notation(comma=comma, colon=match[2], is_indented=bool(match[1]))
            calls = replace(calls, notation=notation)
        else:
            parameters, notation, argument = _parameters(sample)
            calls = replace(_around(argument, one, two), parameters=parameters, notation=notation)
    except _UnknownShapeError:
        return None
    if not _reads_back(calls, written({KEY: VALUE, OTHER_KEY: _NUMBER}).strip()):
        return None
    # In a JSON list of calls, a model may or may not write an id after the arguments.
    is_list = calls.start.endswith("[") and calls.heads[0] == MISTRAL_LIST.heads[0]
    tails = MISTRAL_LIST.tails if is_list and calls.tails[0] in MISTRAL_LIST.tails else calls.tails
    return replace(calls, tails=tails, opener=_opener(calls, turn_end))


def _reads_back(calls: Calls, text: str) -> bool:
    """Whether the inferred markers are such that the parser finds the sample call in its text."""
    markers, closings = calls.parameters, calls.start + calls.tails[0] + calls.end
    if "{name}" not in calls.heads[0] or "{name}" in closings:
        return False
    if markers and not (calls.tails[0].strip() and all(markers.text or ())):
        return False
    opener = (calls.start + calls.heads[0]).lstrip()
    bare = {NAME: [KEY]} if markers and markers.text == markers.value else {}
    parser = ReplyParser(Syntax(calls=calls, openers=(opener,), bare_parameters=bare))
    pieces = [(kind, "".join(text.split())) for kind, text in parser.add(text, is_last=True)]
    arguments = f'{{"{KEY}":"{VALUE}","{OTHER_KEY}":{_NUMBER}}}'
    return pieces == [("call", NAME), ("arguments", arguments)]


def _around(arguments: str, one: str, two: str) -> Calls:
    """Splits what surrounds the arguments into what each call has, and what the reply has once."""
    before, after = _split(one, arguments)
    if two.count(arguments) != 2:
        return Calls(heads=(before,), tails=(after,), separator=None)
    _, between, after = two.split(arguments)
    head = common_end(before, between)
    tail = common_start(after, between.removesuffix(head))
    return Calls(
        start=before.removesuffix(head),
        heads=(head,),
        tails=(tail,),
        separator=between.removesuffix(head).removeprefix(tail),
        end=after.removeprefix(tail),
    )


def _parameters(sample: Written) -> tuple[Parameters, Notation, str]:
    """Returns the markers of an argument, the notation, and the text of the sample argument."""
    text, separator = _parameter(sample, VALUE)
    value = tuple(m.replace('"number"', '"{type}"') for m in _parameter(sample, _NUMBER)[0])
    argument = (text[0] + VALUE + text[1]).replace("{key}", KEY)
    nested = sample({KEY: {OTHER_KEY: [VALUE, VALUE]}})
    has_cdata = CDATA[0] in sample({KEY: "a < b\n& c"})
    parameters = Parameters((value[0], value[1]), text, separator, has_cdata=has_cdata)
    before_item, between_items, _ = _split(nested, VALUE, parts=3)
    if value[0].replace("{key}", OTHER_KEY) in nested and value[1]:
        item_key = re.findall(r"\w+", before_item.removesuffix(value[0].partition("{key}")[2]))[-1]
        return replace(parameters, item_key=item_key), Notation(), argument

    quote = before_item.rpartition("[")[2]
    quotes = {quote}
    if not value[1]:  # a value has no closing marker, so what surrounds a string are quotes
        parameters, quotes = replace(parameters, text=None), {quote, text[1]}
    if not all(quotes):
        raise _UnknownShapeError
    is_python = "'" in quotes or (parameters.text is None and quote == '"')
    notation = Notation(
        quotes=('"', "'") if is_python else (quote,),
        comma=between_items.replace(quote, ""),
        colon=before_item.rpartition("[")[0].rpartition(OTHER_KEY)[2].removeprefix(quote),
        has_bare_keys=quote + OTHER_KEY not in nested,
    )
    return parameters, notation, argument


def _parameter(sample: Written, value: object) -> tuple[tuple[str, str], str]:
    """Returns the markers around an argument with this value, and the separator of two."""
    both = sample({KEY: value, OTHER_KEY: value})
    before, between, after = _split(both, str(value), parts=3)
    before, _, after_key = before.rpartition(KEY)
    between = between.rpartition(OTHER_KEY)[0].replace(KEY, "{key}")
    if not before:
        raise _UnknownShapeError
    before_key = common_end(before, between)
    end = common_start(after.replace(OTHER_KEY, "{key}"), between.removesuffix(before_key))
    separator = between.removesuffix(before_key).removeprefix(end)
    return (f"{before_key}{{key}}{after_key}", end), separator


def _opener(calls: Calls, turn_end: str) -> str:
    """Returns the first tag of the calls. Bare JSON has none, since any text may hold that."""
    literal = split_at_hole(calls.start + calls.heads[0])[0].lstrip()
    tag = TAG.search(literal)
    if tag and tag[0] != turn_end:
        return literal[: tag.end()]
    return "" if literal.startswith(("{", "[")) else literal.split("{")[0].rstrip()


def _split(text: str, separator: str, *, parts: int = 2) -> list[str]:
    if len(found := text.split(separator)) != parts:
        raise _UnknownShapeError
    return found
