"""Writes tools, calls and results into plain messages, where a template does not render them."""

from itertools import groupby, pairwise
from typing import Any

from gateway.output.formats import Calls
from gateway.output.writer import write_calls
from gateway.prompt.template import to_json
from gateway.request import TemplateMessage

_LIST = "You can call these tools:\n\n{tools}\n\n"
_INSTRUCTIONS = """To call one, write exactly this, and nothing after your calls:
{call}
You then get its result. Call tools for as long as you need them, and then answer in words."""
# A small model that was not trained on tools may make its last call again and again. The
# wording was tried on SmolLM2-360M, which takes "call another tool if you need one" as an order.
_REMINDER = (
    "\nUsing this result, and any further tools that you need, now reply in your own words to: "
)
_LONGEST_REMINDER = 400  # characters of the question
_EXAMPLE = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}


def with_instructions(
    messages: list[TemplateMessage], calls: Calls, tools: list[dict[str, Any]]
) -> list[TemplateMessage]:
    """Adds to the system message how to call a tool, and a list of any `tools`."""
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    text = _LIST.format(tools=listed) if tools else ""
    text += _INSTRUCTIONS.format(call=write_calls(calls, [_EXAMPLE]))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def with_reasoning_as_text(
    messages: list[TemplateMessage], opening: str, closing: str
) -> list[TemplateMessage]:
    """Keeps the reasoning before calls, for a template that has no field for it."""
    return [
        message | {"content": f"{opening}\n{thought}\n{closing}\n{message['content']}"}
        if message.get("tool_calls") and (thought := message.get("reasoning_content"))
        else message
        for message in messages
    ]


def with_calls_as_text(messages: list[TemplateMessage], calls: Calls) -> list[TemplateMessage]:
    def rewritten(message: TemplateMessage) -> TemplateMessage:
        written = write_calls(calls, [call["function"] for call in message["tool_calls"]])
        text = message["content"]
        gap = "\n" if text and not text.endswith("\n") else ""
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": text + gap + written}

    return [rewritten(message) if message.get("tool_calls") else message for message in messages]


def with_results_as_text(
    messages: list[TemplateMessage], *, is_generic: bool
) -> list[TemplateMessage]:
    """Turns each run of results into one message of the user's. It reminds the model of the
    question after a step that only repeats the last, and in the generic format after the first."""
    result: list[TemplateMessage] = []
    question, last_step = "", None
    runs = [list(run) for _, run in groupby(messages, key=lambda message: message["role"])]
    for run, following in pairwise([*runs, []]):
        if run[0]["role"] == "tool":
            blocks = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            text = "\n".join(blocks)
            step = result[-1:], text
            is_superseded = any(message["role"] == "user" for message in following)
            is_due = step == last_step or (is_generic and last_step is None)
            reminds = is_due and question and not is_superseded
            reminder = _REMINDER + question[-_LONGEST_REMINDER:] if reminds else ""
            result.append({"role": "user", "content": text + reminder})
            last_step = step
            continue
        result += run
        if run[0]["role"] == "user":
            question, last_step = run[-1]["content"], None
    return result
