"""Describes a reply's syntax to a worker: where stop strings apply, and how to end its reasoning.

The sections follow the same markers as `ReplyParser`, up to the start of the calls.
"""

from collections.abc import Iterable

from common.protocol.sections import Section
from gateway.output.formats import Content
from gateway.output.markers import split_at_hole
from gateway.output.parser import opener_in_reasoning
from gateway.output.syntax import Syntax

# Indexes of sections. The first is a copy of the one that the prompt ends in.
_OPENING, _REASONING, _CLOSED, _ANSWER, _CONTENT, _CALLS = range(1, 7)


def sections_of(syntax: Syntax) -> list[Section]:
    """Returns a reply's sections, or none if all of it is content."""
    if not (syntax.reasoning or syntax.content or syntax.openers):
        return []
    sections = _labelled(syntax, syntax.content) if syntax.content else _free(syntax)
    first = _REASONING if syntax.is_reasoning else _CONTENT if syntax.is_answering else _OPENING
    sections[_REASONING] = Section("reasoning", _reasoning_exits(syntax))
    sections[_CALLS] = Section("other")
    return [sections[first], *(sections[index] for index in sorted(sections))]


def last_thought(syntax: Syntax, message: str) -> str:
    """Returns as much of a budget's message as would stay inside the reasoning."""
    for marker in _reasoning_exits(syntax):
        message = message.partition(marker)[0]
    return message


def reasoning_endings(syntax: Syntax, *, must_call: bool) -> list[str]:
    """Returns the markers to force when a budget is spent, as in `ReasoningBudget.endings`."""
    assert syntax.reasoning
    closing, calls = syntax.reasoning[1], syntax.calls
    if not syntax.content:
        return ["\n" + closing]
    # Here reasoning may follow reasoning, so the next block is opened too. With tools, the model
    # first gets one chance to choose between an answer and a call.
    if not calls:
        return [closing + syntax.content.openings[0]]
    call = split_at_hole(calls.start + calls.heads[0])[0]
    return [closing, closing + (call if must_call else syntax.content.openings[0])]


def _reasoning_exits(syntax: Syntax) -> dict[str, int]:
    opener = opener_in_reasoning(syntax.calls) if syntax.calls else None
    return _exits([opener or ""], _CALLS) | _exits((syntax.reasoning or ())[1:], _CLOSED)


def _free(syntax: Syntax) -> dict[int, Section]:
    calls = _exits(syntax.openers, _CALLS)
    first, anywhere = (calls, {}) if syntax.calls_come_first else ({}, calls)
    opening = _exits((syntax.reasoning or ())[:1], _REASONING)
    answer = _ANSWER if first else _CONTENT
    sections = {
        _CLOSED: Section("other", otherwise=answer, trims=True),
        _ANSWER: Section("other", first, otherwise=_CONTENT),
        _CONTENT: Section("content", anywhere, trims=bool(anywhere)),
    }
    sections[_OPENING] = Section("other", opening, answer) if opening else sections[answer]
    return sections


def _labelled(syntax: Syntax, content: Content) -> dict[int, Section]:
    labels = _exits(syntax.openers, _CALLS) | _exits(content.openings, _CONTENT)
    labels |= _exits((syntax.reasoning or ())[:1], _REASONING)
    labels |= _exits([content.ending.removeprefix(content.closing)], _OPENING)
    # With tools there is a grammar, under which text without a label can only be a call.
    between = Section("other", labels, _CALLS if syntax.openers else _ANSWER, trims=True)
    ends = dict.fromkeys(filter(None, (content.closing, content.ending)), _OPENING)
    return {
        _OPENING: between,
        _CLOSED: between,
        _ANSWER: Section("content"),
        _CONTENT: Section("content", ends),
    }


def _exits(markers: Iterable[str], index: int) -> dict[str, int]:
    """Returns exits to one section, by the literal text that each marker begins with."""
    literals = (split_at_hole(marker)[0].lstrip() for marker in markers)
    return dict.fromkeys(filter(None, literals), index)
