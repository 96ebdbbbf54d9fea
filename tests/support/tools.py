"""Tools, and small templates that write calls as each family of models does."""

import sys
from pathlib import Path

TEMPLATES = Path(sys.prefix, "share/llama.cpp/models/templates")

WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 20},
            "unit": {"type": "string", "enum": ["C", "F"]},
            "days": {"$ref": "#/$defs/Days"},
        },
        "required": ["city"],
        "$defs": {"Days": {"type": "integer", "minimum": 1, "maximum": 9}},
    },
}
CLOCK = {"name": "clock", "description": "The time"}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]

_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_NINE = "{{ c.id if c.id | length == 9 else raise_exception('An id has nine characters') }}"
_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": @}\n</tool_call>',
    "qwen_xml": (
        "<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for k, v in c.function.arguments | items %}"
        "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>"
    ),
    "llama3": (
        "{{ raise_exception('One call only') if not loop.first }}"
        '{"name": "{{ c.function.name }}", "parameters": @}'
    ),
    "mistral_list": (
        '[TOOL_CALLS][{"name": "{{ c.function.name }}", "arguments": @, "id": "' + _NINE + '"}]'
    ),
    "mistral_args": f"[TOOL_CALLS]{{{{ c.function.name }}}}[CALL_ID]{_NINE}[ARGS]@",
}
STYLES = list(_CALLS)


def template(style="hermes", opening=""):
    """Returns a chat template. It has a `</think>`, so that it counts as a reasoning model's."""
    return (
        "{# </think> #}{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{{ extra }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        + _CALLS[style].replace("@", _ARGUMENTS)
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


PARIS = '{"city": "Paris", "days": 2}'
TWO_CALLS = f"Let me look.\n{hermes_call('weather', PARIS)}\n{hermes_call('clock', '{}')}"
