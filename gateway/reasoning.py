"""A request's options for reasoning, and how they combine with the gateway's flags."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none"]

LONGEST_BUDGET_MESSAGE = 4096


class Reasoning(msgspec.Struct, frozen=True, kw_only=True):
    """What a request asks for. None leaves the choice to the gateway."""

    format: ReasoningFormat | None = None
    can_repeat: bool = False  # its dialect can send the same text as reasoning and as content
    budget: int | None = None
    budget_param: str | None = None  # the field that gave the budget
    budget_message: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReasoningDefaults:
    is_on: bool | None = None  # None leaves it to the template
    effort: str | None = None
    format: ReasoningFormat = "auto"
    budget: int | None = None
    budget_message: str = ""

    def variables(self, given: dict[str, Any], *, is_implied: bool) -> dict[str, Any]:
        """Adds the flags' variables to those that a request gives its template. If its
        `enable_thinking` `is_implied`, the dialect set that and not the client."""
        effort = {} if self.effort in (None, "none") else {"reasoning_effort": self.effort}
        switch = self._switch(given, is_implied=is_implied)
        return effort | given | ({} if switch is None else {"enable_thinking": switch})

    def applied_to(
        self, asked: Reasoning, variables: dict[str, Any], *, is_implied: bool
    ) -> Reasoning:
        """Fills in what a request leaves open. `variables` are its own for the template."""
        format = asked.format or self.format
        if format == "deepseek-legacy" and not asked.can_repeat:
            format = "deepseek"
        budget, message = self.budget, self.budget_message
        if asked.budget is not None:
            budget = asked.budget
        elif self._switch(variables, is_implied=is_implied) is False:
            budget, message = 0, ""  # for templates that ignore `enable_thinking`
        if asked.budget_message is not None:
            message = asked.budget_message
        return msgspec.structs.replace(asked, format=format, budget=budget, budget_message=message)

    def _switch(self, given: dict[str, Any], *, is_implied: bool) -> Any:
        """Returns `enable_thinking` as the client or else a flag has set it, or None."""
        if "enable_thinking" in given and not is_implied:
            return given["enable_thinking"]
        if self.is_on is None and self.effort == "none" and "reasoning_effort" not in given:
            return False
        return self.is_on
