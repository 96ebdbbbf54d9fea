"""Infers a model's chat format, by comparing how its template renders sample chats.

So a model that Paceline has never seen needs no code. A declaration in `gateway/output/formats.py`
takes the place of what is inferred only where the model may write more than its template shows.
"""

import re
from collections.abc import Collection, Container
from typing import Any, NamedTuple

from msgspec.structs import replace

from gateway.output import formats
from gateway.output.formats import Calls, ChatFormat, Content
from gateway.output.markers import split_at_hole
from gateway.prompt.call_inference import infer_calls
from gateway.prompt.habits import ANSWER, KEY, QUESTION, THOUGHT, VALUE, Habits, reply
from gateway.prompt.overlap import TAG, common_start, units

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# Tokens that end a reply with calls, in models that end an answer with another.
_CALL_ENDS = ("<|call|>", "<|calls|>", "<|eom_id|>", "<|tool_response>")

# By text in a template that only this format has.
_DECLARED = {
    "<|channel|>final": formats.HARMONY,
    "<|end_of_msg|>": formats.KIMI_K3,
}
# For a template that lists tools and renders no calls, by text in its prompt.
_ASKED_FOR = {
    "<tool_call>": formats.HERMES,
    "<|tool_call|>": formats.GRANITE_3,
    "List of tools: ": formats.LFM,
}
# What start-up calls a format, by text in its markers. The first match counts.
_NAMES = {
    "<seed:tool_call>": "Seed-OSS",
    "minimax": "MiniMax",
    "<|tool_call>call:": "Gemma 4",
    "<arg_key>": "GLM",
    "DSML": "DeepSeek DSML",
    "tool\u2581calls\u2581begin": "DeepSeek",
    "<|tool_calls_section_begin|>": "Kimi K2",
    "<|tool_call_start|>": "LFM",
    "<|START_ACTION|>": "Cohere",
    "[TOOL_CALLS]": "Mistral",
    "<|python_tag|>": "Llama 3",
    "<tool_call>\n<function=": "Qwen XML",
    '<tool_call>\n{"name"': "Hermes",
}


class Inferred(NamedTuple):
    format: ChatFormat
    is_native: bool  # the template renders calls, in this format
    is_generic: bool  # nothing shows the model's own calls, so it is asked for Hermes's


def infer_format(habits: Habits, tokens: Container[str], end_tokens: Collection[str]) -> Inferred:
    """`tokens` are the vocabulary's texts, and `end_tokens` those that end a reply."""
    source = habits.template.source
    if declared := next((each for sign, each in _DECLARED.items() if sign in source), None):
        return Inferred(declared, is_native=habits.shows_calls, is_generic=False)
    replies = _Replies(habits, end_tokens)
    reasoning = replies.reasoning or _tags_in(source, tokens)
    native = replies.calls(reasoning) if habits.shows_calls else None
    content = replies.content(reasoning, native)
    if native and content:  # then calls begin only where content has been closed
        native = replace(native, opener="")
    elif native and not split_at_hole(native.start + native.heads[0])[0].strip():
        native = None  # nothing would tell a call from an answer
    prompt = habits.sample(opens_reply=True) if habits.shows_tools else ""
    calls = native or next((each for sign, each in _ASKED_FOR.items() if sign in prompt), None)
    name = _name(calls) if calls else "generic"
    format = ChatFormat(
        name=name,
        calls=calls or formats.HERMES,
        reasoning=reasoning,
        content=content,
        reopens_reasoning=name == "Gemma 4",
    )
    return Inferred(format, is_native=native is not None, is_generic=calls is None)


class _Replies:
    """Cuts what the model itself writes out of rendered sample chats."""

    def __init__(self, habits: Habits, end_tokens: Collection[str]) -> None:
        self._habits = habits
        self._prompt = self._after_question(opens_reply=True)
        earlier = self._after_question(reply(ANSWER), {"role": "user", "content": "More"})
        self._answer = self._after_question(reply(ANSWER))
        # What stands between the question and any reply, which the prompt ends with.
        self._header = common_start(self._prompt, earlier, self._answer)
        self.reasoning = self._find_reasoning()
        self._ends = [*self._tags_after_turn(earlier), *end_tokens, *_CALL_ENDS]

    def calls(self, reasoning: tuple[str, str] | None) -> Calls | None:
        def written(*arguments: dict[str, Any]) -> str:
            text = self._written(self._after_question(reply("", *arguments)), reasoning)
            return self._without_end(text)

        calls = infer_calls(written, self._ends[0], may_be_several=self._habits.takes_several_calls)
        # A declaration also has the variants that the family's models write.
        known = (each for each in formats.STYLES.values() if calls and _is_variant(calls, each))
        return next(known, calls)

    def content(self, reasoning: tuple[str, str] | None, calls: Calls | None) -> Content | None:
        """Returns the markers of content, if an answer begins with one that calls lack."""
        opening, has_answer, ending = self._written(self._answer, reasoning).partition(ANSWER)
        # A label that is a plain word keeps the space after it, as a tool's name does.
        opening = opening.lstrip() if opening.strip().isalnum() else opening.strip()
        if not (has_answer and opening and calls):
            return None
        first = split_at_hole(calls.start + calls.heads[0])[0].strip()
        if first.startswith(opening):
            return None
        ending = self._without_end(ending).strip()
        with_text = self._written(self._after_question(reply(ANSWER, {KEY: VALUE})), reasoning)
        other_opening, has_text, rest = with_text.partition(ANSWER)
        if has_text and VALUE in rest and other_opening.strip():
            closing = self._closing(rest.partition(VALUE)[0])
            others = {other_opening.strip()} - {opening.strip()}
            return Content((opening, *others), closing, ending)
        closing = ending or (reasoning[1] if reasoning else "")
        return Content((opening,), closing, ending) if closing else None

    def _find_reasoning(self) -> tuple[str, str] | None:
        samples = reply(ANSWER, thought=THOUGHT), reply("", {KEY: VALUE}, thought=THOUGHT)
        text = next((t for t in map(self._after_question, samples) if THOUGHT in t), None)
        if text is None:
            return None
        before, _, after = text.partition(THOUGHT)
        self._header = header = common_start(self._header, before)
        opening = (before.removeprefix(header) or self._prompt.removeprefix(header)).strip()
        last = "".join(units(header.rstrip())[-1:])
        if TAG.fullmatch(last) and (not opening or after.lstrip().startswith(opening)):
            # Every reply begins with the marker, even one without reasoning.
            opening, self._header = last, header.rstrip().removesuffix(last)
        closing = self._closing(re.split(f"{ANSWER}|{KEY}", after)[0])
        return (opening, closing) if opening and closing else None

    def _tags_after_turn(self, earlier: str) -> list[str]:
        """Returns the tags after an answer, less the one that closes its label, if it has one."""
        opening, _, rest = self._written(self._answer, self.reasoning).partition(ANSWER)
        following = (rest.strip() or earlier.partition(ANSWER)[2]).split()[:1]
        tags = TAG.findall("".join(following)) or following or [""]
        is_labelled = self.reasoning is not None and TAG.search(opening) and len(tags) > 1
        return tags[1:3] if is_labelled else tags[:2]

    def _closing(self, text: str) -> str:
        """Returns the marker that `text` begins with: a tag, or with channels, the next header."""
        own = units(text.strip())
        header = units(self._header.strip())
        has_header = bool(header) and header[-1] in own
        return "".join(own[: own.index(header[-1]) + 1 if has_header else 1])

    def _written(self, text: str, reasoning: tuple[str, str] | None) -> str:
        """Removes the header, and the markers of reasoning that is empty."""
        text = text.removeprefix(common_start(self._header, text))
        # Some templates put instructions before the header of only the reply to come.
        last = units(self._prompt.rstrip())[-1:]
        for marker in reasoning or filter(TAG.fullmatch, last):
            text = text.lstrip().removeprefix(marker)
        return text

    def _without_end(self, text: str) -> str:
        """Cuts a reply before the token that ends it, which is no part of its text."""
        start = text.rfind(VALUE) + 1
        ends = [at for end in self._ends if end and (at := text.find(end, start)) >= 0]
        return text[: min(ends, default=len(text))]

    def _after_question(self, *turns: dict[str, Any], opens_reply: bool = False) -> str:
        return self._habits.sample(*turns, opens_reply=opens_reply).partition(QUESTION)[2]


def _tags_in(source: str, tokens: Container[str]) -> tuple[str, str] | None:
    known = (tags for tags in _REASONING_TAGS if tags[1] in source or tags[1] in tokens)
    # A model may have the tokens of both pairs, and its template then tells which it uses.
    return max(known, key=lambda tags: tags[1] in source, default=None)


def _is_variant(calls: Calls, known: Calls) -> bool:
    """Whether a declaration allows all that was inferred."""
    firsts = [(known.start + head).strip() for head in known.heads]
    return (
        (calls.start + calls.heads[0]).strip() in firsts
        and (calls.tails[0] + calls.end).rstrip() in [tail + known.end for tail in known.tails]
        and (calls.parameters, calls.notation) == (known.parameters, known.notation)
    )


def _name(calls: Calls) -> str:
    key = calls.parameters.value[0] if calls.parameters else ""
    markers = calls.start + "".join(calls.heads) + key
    return next((name for sign, name in _NAMES.items() if sign in markers), "the template's own")
