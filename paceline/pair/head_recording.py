"""Records a trained head's tokens, and what its passes cost.

A head's token depends on how deep in a draft it is, and on states that only the target gives. So
the target answers again, with the head drafting at a fixed length, and each position of a reply
keeps the token that the head had there.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence

from common.protocol.messages import Job
from worker.costs.curve import CostCurve
from worker.simulation.traces import HeadRecord, Trace
from worker.slots.slot import Slot
from worker.speculation.drafters.base import Drafter
from worker.speculation.heads.follower import Follower
from worker.speculation.proposal import Proposal

RECORDED_LENGTH = 6  # a longer draft would make the recording slow
_SIZES = 1, 2, 4, 8, 16, 64


class DraftLog(Drafter):
    """Proposes nothing, and notes what the head does."""

    name = "log"

    def __init__(self) -> None:
        self._drafted = defaultdict[str, dict[int, tuple[int, float]]](dict)

    def begin_pass(self, drafts: Mapping[Slot, Proposal | None], seconds: float) -> None:
        """A step replaces what the last one had drafted after its rejected token."""
        for slot, proposal in drafts.items():
            drafted = self._drafted[slot.job.id]
            for position in range(slot.generated, slot.generated + RECORDED_LENGTH):
                drafted.pop(position, None)
            for position, each in enumerate(proposal.tokens if proposal else (), slot.generated):
                drafted[position] = each.token, each.confidence

    def trace(self, job: Job, reply: list[int]) -> Trace:
        """The head had no say in the token after a draft that was accepted whole. Such a position
        gets the outcome and the confidence of a random other one."""
        drafted, dice = self._drafted[job.id], random.Random(0)
        seen = [
            (drafted[n][0] == token, drafted[n][1]) for n, token in enumerate(reply) if n in drafted
        ]

        def invented(token: int) -> tuple[int, float]:
            is_right, confidence = dice.choice(seen or [(False, 0.0)])
            return token if is_right else -1, confidence

        tokens = [drafted.get(n) or invented(token) for n, token in enumerate(reply)]
        return Trace(job.prompt, reply, tokens)


def costs_of(follower: Follower, scale: float) -> tuple[dict[int, float], HeadRecord]:
    """Returns the seconds of the head's drafts and the rest of its record, times `scale`."""

    def table(curve: CostCurve, sizes: Sequence[int]) -> dict[int, float]:
        return {size: scale * curve.seconds(size) for size in sizes}

    # A block has at least one token beside its anchor.
    drafts = table(follower.costs.drafts, _SIZES if follower.is_chain else _SIZES[1:])
    upkeep = table(follower.costs.upkeep, _SIZES)
    return drafts, HeadRecord(not follower.is_chain, follower.head.max_length, upkeep)
