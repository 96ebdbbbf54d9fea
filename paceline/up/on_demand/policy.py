"""Decides which models to load and to unload. It does no I/O, and is given the time.

Models that wait are served in the order in which they began to. The first may take the memory of
any idle model at once, and that of a busy one which has had its turn. A later one goes ahead only
with memory that those before it do not need, so none starves.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

# A shorter pause is only the gap between one client's requests.
IDLE_SECONDS = 1.0
# A busy model is drained once another has waited this long, and it has had its turn.
PATIENCE_SECONDS = 5.0
# A turn is this many times as long as the load took, which keeps models from thrashing.
TURN_LOADS, SHORTEST_TURN_SECONDS, LONGEST_TURN_SECONDS = 4, 10.0, 120.0


class Phase(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()  # it takes no more requests, and keeps its memory until its replies end


@dataclass(eq=False)
class Usage:
    """What the policy knows of one model."""

    needs: Mapping[str, int] = field(default_factory=dict)  # bytes by device
    idle_limit: float = math.inf
    is_pinned: bool = False
    phase: Phase = Phase.UNLOADED
    wanted_at: float | None = None  # since when it has waited to be loaded
    may_displace: bool = True  # false for a preload, which takes only free memory
    started_at: float = 0.0
    loaded_at: float = 0.0
    used_at: float = 0.0
    drained_at: float = 0.0  # when it began to unload

    @property
    def turn_ends_at(self) -> float:
        turn = max(TURN_LOADS * (self.loaded_at - self.started_at), SHORTEST_TURN_SECONDS)
        return self.loaded_at + min(turn, LONGEST_TURN_SECONDS)


@dataclass(frozen=True)
class Room:
    capacity: Mapping[str, int]  # a device that is not here has no limit
    most_models: float = math.inf

    def holds(self, models: Iterable[Usage]) -> bool:
        """A model that is larger than a device counts as filling it, and so is tried alone."""
        count, taken = 0, Counter[str]()
        for model in models:
            count += 1
            taken.update({d: min(n, self.capacity.get(d, n)) for d, n in model.needs.items()})
        fits = all(size <= self.capacity.get(device, size) for device, size in taken.items())
        return fits and count <= self.most_models


@dataclass
class Decision:
    load: Usage | None = None  # one at a time, since a worker times its passes as it starts
    unload: list[Usage] = field(default_factory=list)
    refuse: list[Usage] = field(default_factory=list)  # pinned models leave no room for these


def decide(models: Sequence[Usage], room: Room, now: float) -> Decision:
    present = [model for model in models if model.phase != Phase.UNLOADED]
    decision = Decision(unload=[model for model in present if _has_expired(model, now)])
    # The models that will be loaded once all that is under way, or planned below, is done.
    planned = [m for m in present if m.phase != Phase.UNLOADING and m not in decision.unload]
    can_load = all(model.phase != Phase.LOADING for model in present)
    for model in _in_order_of_waiting(models):
        if not room.holds([model, *(each for each in planned if each.is_pinned)]):
            decision.refuse.append(model)
            continue
        if (displaced := _displaced_by(model, planned, present, room, now)) is None:
            if model.may_displace:
                break  # those before it need the memory. Later ones could keep it waiting for ever.
            continue
        if all(_gives_way(each, model, now) for each in displaced):
            decision.unload += displaced
        planned = [each for each in (*planned, model) if each not in displaced]
        if can_load and not displaced and room.holds([model, *present]):
            decision.load, can_load = model, False
    return decision


def _in_order_of_waiting(models: Sequence[Usage]) -> list[Usage]:
    waiting = (m for m in models if m.phase == Phase.UNLOADED and m.wanted_at is not None)
    return sorted(waiting, key=lambda m: (not m.is_pinned, not m.may_displace, m.wanted_at))


def _has_expired(model: Usage, now: float) -> bool:
    is_idle = now - model.used_at >= max(model.idle_limit, IDLE_SECONDS)
    return model.phase == Phase.LOADED and is_idle and not model.is_pinned


def _is_idle(model: Usage, now: float) -> bool:
    return model.phase == Phase.LOADED and now - model.used_at >= IDLE_SECONDS


def _gives_way(model: Usage, waiter: Usage, now: float) -> bool:
    assert waiter.wanted_at is not None
    is_due = now >= max(model.turn_ends_at, waiter.wanted_at + PATIENCE_SECONDS)
    return _is_idle(model, now) or (model.phase == Phase.LOADED and is_due)


def _displaced_by(
    waiter: Usage, planned: list[Usage], present: list[Usage], room: Room, now: float
) -> list[Usage] | None:
    """Returns the models that must go for this one, or None if no choice of them is enough."""
    movable = [m for m in planned if m in present and not m.is_pinned and waiter.may_displace]
    idle = sorted((m for m in movable if _is_idle(m, now)), key=lambda m: m.used_at)
    # A long reply may hold a draining model's memory for minutes, while an idle one's is at hand.
    draining = [m for m in present if _is_slow_to_drain(m, now)]
    if (found := _fewest(idle, [waiter, *planned, *draining], room)) is not None:
        return found
    busy = (m for m in movable if m not in idle)
    in_turn = sorted(busy, key=lambda m: (m.phase == Phase.LOADING, m.turn_ends_at))
    return _fewest(idle + in_turn, [waiter, *planned], room)


def _is_slow_to_drain(model: Usage, now: float) -> bool:
    return model.phase == Phase.UNLOADING and now - model.drained_at >= PATIENCE_SECONDS


def _fewest(candidates: list[Usage], models: list[Usage], room: Room) -> list[Usage] | None:
    """Picks candidates without which the models fit. It spares each that it can, the last first."""

    def is_enough(gone: list[Usage]) -> bool:
        return room.holds(model for model in models if model not in gone)

    if not is_enough(chosen := list(candidates)):
        return None
    for spared in reversed(candidates):
        if is_enough(fewer := [model for model in chosen if model is not spared]):
            chosen = fewer
    return chosen
