"""How to parse one reply's text. It is stored with the request, so all gateways agree."""

import msgspec

from gateway.output.formats import Calls, CallStyle, Content

UNLISTED = "*"  # in `Syntax`, it stands for the parameters that a schema does not list


class Syntax(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The parts of a chat format that one reply may use, and where in them its prompt ends."""

    reasoning: tuple[str, str] | None = None  # the markers, if the reply may begin with reasoning
    is_reasoning: bool = False  # the prompt ends inside the reasoning
    content: Content | None = None
    is_answering: bool = False  # the prompt ends inside the markers of content
    keeps_markers: bool = False  # all that is not a call is content, as the model wrote it
    repeats_reasoning: bool = False  # beside that content, the reasoning is given as such too
    calls: Calls | None = None
    style: CallStyle | None = None  # the name of `calls` in release 0.2, if it had them
    openers: tuple[str, ...] = ()  # any of these begins the calls, which go on to the end
    calls_come_first: bool = False  # calls cannot follow free text
    # Where a format does not mark strings, a value's type comes from the tool's schema. By tool:
    # the parameters that are strings, and the other types of those that may be strings. An empty
    # list is for a parameter that is never an unquoted string, beside `UNLISTED` ones that may be.
    bare_parameters: dict[str, list[str]] = {}
    mixed_parameters: dict[str, dict[str, list[str]]] = {}
