"""Turns a request's reasoning budget into the tokens that a worker forces once it is spent."""

from common.errors import RequestError
from common.protocol.sections import ReasoningBudget
from gateway.output.grammar import spells_markers
from gateway.output.sections import last_thought, reasoning_endings
from gateway.output.syntax import Syntax
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.tasks import Prepare
from gateway.request import Tools


def budget_of(
    task: Prepare, tools: Tools | None, syntax: Syntax, encoder: PromptEncoder
) -> ReasoningBudget | None:
    asked = task.reasoning
    if asked.budget is None or not syntax.reasoning:
        return None
    if task.format and not tools and spells_markers(task.format, syntax):
        if asked.budget_param is None:  # a gateway's default gives way
            return None
        problem = "cannot be used with a `grammar` that spells out the reasoning's markers"
        message = f"`{asked.budget_param}` {problem}."
        raise RequestError(message, param=asked.budget_param, code="unsupported")
    first, *later = reasoning_endings(syntax, must_call=bool(tools and tools.is_required))
    thought = last_thought(syntax, asked.budget_message or "")
    endings = [encoder.encode_reply(thought, first), *(encoder.encode_reply("", m) for m in later)]
    return ReasoningBudget(asked.budget, endings)
