"""Finds out how a chat template writes tool calls, and adapts a chat to that."""

import hashlib
import re
from itertools import pairwise
from typing import Any

from common.errors import RequestError
from gateway.output.syntax import CallStyle
from gateway.prompt.template import ChatTemplate, to_json
from gateway.request import TemplateMessage

# How a template may write the probe's call. The first match counts.
_PATTERNS: dict[CallStyle, str] = {
    "hermes": r'<tool_call>\s*\{"name": "probe", "arguments"',
    "qwen_xml": r"<tool_call>\s*<function=probe>\s*<parameter=city>",
    "mistral_list": r'\[TOOL_CALLS] ?\[\{"name": "probe", "arguments"',
    "mistral_args": r"\[TOOL_CALLS]probe(\[CALL_ID]\w+)?\[ARGS]",
    "llama3": r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"',
}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
_PROBE = {"name": "probe", "description": "Finds a style", "parameters": _CITY}
_CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": "probe", "arguments": {"city": "x"}},
}
_PROBE_CHAT: list[TemplateMessage] = [
    {"role": "user", "content": "Call"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Result", "tool_call_id": "a" * 9},
]

_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, write exactly this, and nothing after your calls:
<tool_call>
{{"name": "NAME", "arguments": {{...}}}}
</tool_call>
Its result then comes between <tool_response> and </tool_response>.
If you need no tool, just answer."""
# Without this, a model that was not trained on tools tends to make its last call again.
_REMINDER = "Using this result, and another tool only if you must, now reply in your own words to: "
_LONGEST_REMINDER = 400  # characters of the question


def native_style(template: ChatTemplate) -> CallStyle | None:
    """Returns the template's style of calls, or None if it renders no tools or no known style."""
    text = _try(template, _PROBE_CHAT, [{"type": "function", "function": _PROBE}])
    styles = (style for style, pattern in _PATTERNS.items() if re.search(pattern, text))
    return next(styles, None) if str(_PROBE["description"]) in text else None


def takes_system_message(template: ChatTemplate) -> bool:
    return "Rules" in _try(template, [{"role": "system", "content": "Rules"}, _PROBE_CHAT[0]], None)


def adapted(messages: list[TemplateMessage], style: CallStyle) -> list[TemplateMessage]:
    """Adapts earlier calls, which may come from any model. Mistral's templates want ids of nine
    characters, Llama 3's one call in a message, and Qwen's arguments that are an object."""
    result: list[TemplateMessage] = []
    for message in messages:
        calls = message.get("tool_calls", [])
        if style.startswith("mistral") and calls:
            message = message | {"tool_calls": [c | {"id": _short_id(c["id"])} for c in calls]}
        elif style.startswith("mistral") and message["role"] == "tool":
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
        elif style == "qwen_xml" and calls:
            message = message | {"tool_calls": list(map(_with_an_object, calls))}
        is_split = style == "llama3" and calls
        result += [message | {"tool_calls": [c]} for c in calls] if is_split else [message]
    return result


def normalized(messages: list[TemplateMessage], *, has_system_role: bool) -> list[TemplateMessage]:
    """Merges messages, for a template that wants one system message and alternating roles."""
    rules = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
    result: list[TemplateMessage] = []
    for message in (m for m in messages if m["role"] != "system"):
        last: TemplateMessage = result[-1] if result else {"role": None}
        if message["role"] == "user" and last["role"] in ("user", "tool"):
            result[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        elif message["role"] == last["role"] == "assistant" and "tool_calls" not in last:
            result[-1] = _prefixed(last["content"], "\n\n", message)
        else:
            result.append(message)
    if rules and result and not has_system_role:
        return [_prefixed(rules, "\n\n", result[0]), *result[1:]]
    return [{"role": "system", "content": rules}, *result] if rules else result


def generic_format(
    messages: list[TemplateMessage], tools: list[dict[str, Any]]
) -> list[TemplateMessage]:
    """Writes tools, calls and results as plain messages in Hermes's style, for any template."""
    result: list[TemplateMessage] = []
    pending: list[str] = []  # tools' results
    question = ""
    for message, following in pairwise([*messages, {"role": None}]):
        role, content = message["role"], message["content"]
        question = content if role == "user" else question
        if role == "tool":
            pending.append(f"<tool_response>\n{content}\n</tool_response>")
            if following["role"] in ("tool", "user"):  # many templates want roles to alternate
                continue
            message = {"role": "user", "content": _REMINDER + question[-_LONGEST_REMINDER:]}
        elif calls := message.get("tool_calls"):
            blocks = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in calls]
            message = {"role": role, "content": "\n".join(filter(None, [content, *blocks]))}
        result.append(_prefixed("\n".join(pending), "\n", message) if pending else message)
        pending = []
    if not tools:
        return result
    text = _INSTRUCTIONS.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
    first, *rest = result
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *result]


def _with_an_object(call: TemplateMessage) -> TemplateMessage:
    is_object = isinstance(call["function"]["arguments"], dict)
    return call if is_object else call | {"function": call["function"] | {"arguments": {}}}


def _prefixed(text: str, gap: str, message: TemplateMessage) -> TemplateMessage:
    return message | {"content": f"{text}{gap}{message['content']}"}


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _try(template: ChatTemplate, messages: list[TemplateMessage], tools: list[Any] | None) -> str:
    try:
        return template.render(messages, tools=tools or template.no_tools)
    except RequestError:
        return ""
