"""Gives each model a context and a prompt cache that leave room for the models beside it.

A model's share depends on which models are listed, and never on which are loaded.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from paceline.up.on_demand.policy import Room, Usage
from worker.backend.llama.devices import HOST
from worker.config import default_cache_bytes


class Size(msgspec.Struct, frozen=True):
    """A model at one context."""

    cells: int | None  # None if its flags settle that
    context_limit: int
    needs: dict[str, int]  # bytes by device


class Share(NamedTuple):
    size: Size
    cache_bytes: int  # what is left for cached prompts


def share_of(sizes: Sequence[Size], others: Sequence[Usage], room: Room) -> Share:
    """`sizes` rise from the model's least context, and `others` have the needs of theirs.

    Its neighbours are the pinned models, and then the largest that fit too. What they all leave is
    divided equally. So two models that fit together at their least contexts still do.
    """
    group = [Usage(sizes[0].needs)]
    for other in sorted(others, key=lambda m: (not m.is_pinned, -sum(m.needs.values()))):
        if room.holds([*group, other]):
            group.append(other)
    limits = {
        device: least + _spare(device, group, room.capacity) / len(group)
        for device, least in sizes[0].needs.items()
    }
    fitting = (s for s in sizes[::-1] if all(s.needs.get(d, 0) <= n for d, n in limits.items()))
    size = next(fitting)
    left = limits[HOST] - size.needs[HOST]
    return Share(size, default_cache_bytes(left))


def _spare(device: str, group: Sequence[Usage], capacity: Mapping[str, int]) -> float:
    return max(capacity.get(device, math.inf) - sum(m.needs.get(device, 0) for m in group), 0)
