"""Declares a chat format: the markers that a model writes around reasoning, content and calls.

The grammar and the parser both follow from a declaration. Most are inferred from a template, in
`gateway/prompt/inference.py`. Those here say what a template does not show.

A marker is literal text, with holes: `{name}` for a tool's name, `{key}` for a parameter's, `{id}`
for a call's id or number, and `{type}` for the JSON type of a value that is not a string.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec


class _Declaration(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Notation(_Declaration, frozen=True):
    """How a value is spelled. The defaults are JSON's."""

    quotes: tuple[str, ...] = ('"',)  # one of several characters has no escapes
    comma: str = ", "
    colon: str = ": "
    has_bare_keys: bool = False
    is_indented: bool = False


class Parameters(_Declaration, frozen=True):
    """The markers around each argument, in a format whose arguments are not one JSON object."""

    value: tuple[str, str]
    text: tuple[str, str] | None = None  # around a string, if that is written without quotes
    separator: str = ""
    # If set, objects and arrays nest in these same markers, and an array's items have this key.
    item_key: str | None = None
    has_cdata: bool = False  # a string may be wrapped in `CDATA`


class Calls(_Declaration, frozen=True, kw_only=True):
    """A reply's calls: `start head arguments tail (separator head arguments tail)* end`."""

    heads: tuple[str, ...]  # the template's own, and then others that the model may write
    tails: tuple[str, ...] = ("",)
    start: str = ""
    separator: str | None = ""  # None if a reply has only one call
    end: str = ""
    # The start of `start + head` that, in free text, begins the calls. With none, they follow no
    # free text.
    opener: str = ""
    parameters: Parameters | None = None  # None if the arguments are one object
    notation: Notation = Notation()


class Content(_Declaration, frozen=True):
    """The markers around content, in a format that labels it, such as one with channels."""

    openings: tuple[str, ...]
    closing: str  # if more follows
    ending: str = ""  # if the reply ends


class ChatFormat(_Declaration, frozen=True, kw_only=True):
    name: str
    calls: Calls
    reasoning: tuple[str, str] | None = None
    content: Content | None = None
    reopens_reasoning: bool = False  # the model may reason although its prompt closed the reasoning

    @property
    def markers(self) -> list[str]:
        return list(_texts([self.calls, self.reasoning, self.content]))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, msgspec.Struct):
        yield from _texts(msgspec.structs.astuple(value))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(each)


CDATA = ("<![CDATA[", "]]>")

_NAMED = '{"name": "{name}", "arguments": '
_XML_PARAMETER = ("\n<parameter={key}>\n", "\n</parameter>")

HERMES = Calls(
    opener="<tool_call>",
    heads=("<tool_call>\n" + _NAMED,),
    tails=("}\n</tool_call>",),
    separator="\n",
)
QWEN_XML = Calls(
    opener="<tool_call>",
    heads=("<tool_call>\n<function={name}>",),
    tails=("\n</function>\n</tool_call>",),
    separator="\n",
    parameters=Parameters(_XML_PARAMETER, _XML_PARAMETER),
)
LLAMA_3 = Calls(
    heads=tuple(
        tag + kind + '"name": "{name}", "parameters": '
        for tag in ("", "<|python_tag|>")
        for kind in ("{", '{"type": "function", ')
    ),
    tails=("}",),
    separator=None,
)
MISTRAL_LIST = Calls(
    opener="[TOOL_CALLS]",
    start="[TOOL_CALLS][",
    heads=(_NAMED,),
    tails=(', "id": "{id}"}', "}"),
    separator=", ",
    end="]",
)
MISTRAL_ARGS = Calls(
    opener="[TOOL_CALLS]",
    heads=("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
)

# Release 0.2 stores one of these names with a request, in place of a declaration.
CallStyle = Literal["hermes", "qwen_xml", "llama3", "mistral_list", "mistral_args"]
STYLES: dict[CallStyle, Calls] = {
    "hermes": HERMES,
    "qwen_xml": QWEN_XML,
    "llama3": LLAMA_3,
    "mistral_list": MISTRAL_LIST,
    "mistral_args": MISTRAL_ARGS,
}

LFM = Calls(
    opener="<|tool_call_start|>",
    start="<|tool_call_start|>[",
    heads=("{name}(",),
    tails=(")",),
    separator=", ",
    end="]<|tool_call_end|>",
    parameters=Parameters(("{key}=", ""), separator=", "),
    notation=Notation(quotes=('"', "'")),
)
GRANITE_3 = Calls(
    opener="<|tool_call|>",
    start="<|tool_call|>[",
    heads=(_NAMED,),
    tails=("}",),
    separator=", ",
    end="]",
)

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_JSON_LABELS = (" json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", "")
# The recipient may stand before or after the channel, and a template shows only one of the two.
HARMONY = ChatFormat(
    name="Harmony",
    reasoning=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    content=Content(
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            *(f"<|channel|>final{label}<|message|>" for label in _JSON_LABELS if label),
        ),
        _NEXT_MESSAGE,
        "<|end|>",
    ),
    calls=Calls(
        heads=tuple(
            f"{address}{label}<|message|>"
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for address in (" to=functions.{name}" + channel, channel + " to=functions.{name}")
            for label in _JSON_LABELS
        ),
        separator=_NEXT_MESSAGE,
    ),
)

# Each of its tags is several tokens, which a comparison of rendered chats would cut apart.
KIMI_K3 = ChatFormat(
    name="Kimi K3",
    reasoning=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    content=Content(
        ("<|open|>response<|sep|>",),
        "<|close|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    calls=Calls(
        start="<|open|>tools<|sep|>",
        heads=('<|open|>call tool="{name}" index="{id}"<|sep|>',),
        tails=("<|close|>call<|sep|>",),
        end="<|close|>tools<|sep|><|close|>message<|sep|>",
        parameters=Parameters(
            ('<|open|>argument key="{key}" type="{type}"<|sep|>', "<|close|>argument<|sep|>"),
            ('<|open|>argument key="{key}" type="string"<|sep|>', "<|close|>argument<|sep|>"),
        ),
    ),
)
