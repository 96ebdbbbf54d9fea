"""What the speculator and the planner know of a drafter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken, Proposal


class Price(NamedTuple):
    """What more tokens for one proposal cost, in seconds. A drafter works on all proposals at once,
    so the first two times overlap between proposals, and the last two add up."""

    first_seconds: float  # until the first token is there
    step_seconds: float  # from each token to the next
    token_seconds: float = 0.0  # what this proposal adds to each of the drafter's passes
    follow_up_seconds: float = 0.0  # what the next step pays if the whole draft is accepted


class Drafter(Protocol):
    """A source of draft tokens. Subclass it, and override only what you need.

    A "match" drafter, such as n-gram lookup, costs nothing and needs only `propose`. A model's
    tokens take time, so it has `price` and `draft`, and the planner decides how many to ask for. It
    is "local" if the worker runs its passes, and "remote" if the worker only waits for them.
    """

    name: str  # in token origins and metrics
    kind: Literal["match", "local", "remote"] = "match"

    def propose(self, slot: Slot, after: Sequence[int]) -> Iterable[DraftToken]:
        """Returns the tokens that it has ready, to follow the slot's context and then `after`.
        They may be lazy and endless. In each step, the first call for a slot has no `after`."""
        return ()

    def model_for(self, slot: Slot) -> str | None:
        """Names the model that would draft for this slot, or returns None if none can. Acceptance
        is learnt for each name apart. A drafter with several puts it in `DraftToken.model` too."""
        return self.name

    def price(self, proposals: Sequence[Proposal]) -> Mapping[Proposal, Price]:
        """Returns what it would cost to extend each proposal. It omits those that it cannot."""
        return {}

    def draft(
        self, wanted: Mapping[Proposal, int], timeout: float
    ) -> Mapping[Proposal, DraftToken]:
        """Returns the token after each proposal's stem, for those that have one now.

        The planner hopes for `wanted` more tokens each, and asks again after every call. It should
        wait at most `timeout` seconds. An empty result ends its drafting in this step.
        """
        return {}

    def catch_up_seconds(self, slot: Slot, more_tokens: int = 0) -> float:
        """Returns the time to prefill the slot's tokens that it has not seen, and `more_tokens`."""
        return 0.0

    def cells(self, slot: Slot) -> int:
        """Returns the KV cells that it holds for the slot."""
        return 0

    def begin_step(self, running: Sequence[Slot]) -> None:
        """Is called first in each step, with all slots that hold KV cells."""
        return

    def begin_pass(self, drafts: Mapping[Slot, Proposal | None], seconds: float) -> None:
        """Is called just before the target's pass, which should take `seconds`. Each slot
        that holds KV cells is there, with its proposal if it has one."""
        return

    def observe(self, slot: Slot) -> None:
        """Is called after the pass, once a slot with a proposal has gained its tokens."""
        return

    def release(self, slot: Slot) -> None:
        """Frees all that it holds for a slot whose request has ended or is preempted."""
        return
