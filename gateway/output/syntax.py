"""How to parse one reply's text. It is stored with the request, so all gateways agree."""

from typing import Literal

import msgspec

# hermes        <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>
# qwen_xml      <tool_call>\n<function=f>\n<parameter=a>\n...\n</parameter>\n</function>\n...
# llama3        {"name": "f", "parameters": {...}}
# mistral_list  [TOOL_CALLS][{"name": "f", "arguments": {...}}]
# mistral_args  [TOOL_CALLS]f[ARGS]{...}
CallStyle = Literal["hermes", "qwen_xml", "llama3", "mistral_list", "mistral_args"]


class Syntax(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    reasoning: tuple[str, str] | None = None  # the tags, if the reply may begin with reasoning
    is_reasoning: bool = False  # the prompt ends inside the reasoning
    style: CallStyle | None = None
    openers: tuple[str, ...] = ()  # any of these begins the calls, which go on to the end
    calls_come_first: bool = False  # calls cannot follow text
    # For qwen_xml: by tool, the parameters that are written as bare text, and not as JSON.
    bare_parameters: dict[str, list[str]] = {}
