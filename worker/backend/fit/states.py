"""Chooses how many recurrent states a worker keeps, for drafts and for the prompt cache.

One state of a large hybrid takes over 100 MiB, and llama.cpp gives every sequence id all of its
rollback states. So the models are placed with the fewest that still draft and cache. More then take
a share of the room that is left, before the context grows into the rest.
"""

from dataclasses import replace
from typing import NamedTuple

from worker.backend.fit.budget import Budget, Slack, largest
from worker.backend.fit.choice import Choice
from worker.backend.fit.policy import AGENT_CELLS, Fit
from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import KV, WEIGHTS, Footprints
from worker.config import DEFAULT_CELLS, USUAL_ROLLBACK_STATES, ModelConfig, WorkerConfig

_DEEPER = (5, 7, 11, 16)
# Longer drafts gain less and less. Unless a fixed length asks for them, their states may take this
# share of the target's weights, or so many bytes.
_SHARE_OF_WEIGHTS, _FEW_BYTES = 0.5, 2**30


class States(NamedTuple):
    """What a recurrent model keeps beside each slot's own state."""

    rollback: int  # for each slot, snapshot and checkpoint
    checkpoints: int
    snapshots: int
    size: int  # of one state, in bytes


def states_of(footprints: Footprints, model: ModelConfig) -> States:
    shape = footprints.shape(model)
    fewer, more = (replace(model, caches_prompts=True, snapshots=count) for count in (0, 1))
    low, high = (sum(p[KV] for p in footprints.measure(each).values()) for each in (fewer, more))
    size = int(high - low) // (1 + shape.rollback_states)
    return States(shape.rollback_states, shape.checkpoints, shape.sequences - model.sequences, size)


def choose(config: WorkerConfig, budget: Budget) -> Choice:
    """Returns the fit's whole choice, with the states of any recurrent model."""
    options = _options(config)
    models = (each for each in (config.target, config.draft) if each and not each.embedding)
    if options == [Choice()] or not any(map(budget.sizer.is_recurrent, models)):
        return Fit(config, budget).choose()

    def fitted(option: Choice) -> Choice:
        choice = Fit(option.applied(config), budget).choose()
        return replace(choice, rollback_states=option.rollback_states, snapshots=option.snapshots)

    fewest = fitted(options[0])
    floor = config.fitting.min_cells or (AGENT_CELLS if fewest.host_experts else DEFAULT_CELLS)
    placed = replace(fewest, cells=fewest.cells and min(fewest.cells, floor)).applied(config)
    best = largest(range(len(options)), lambda at: _slack(options[at], placed, budget))
    return fitted(options[best]) if best else fewest


def _options(config: WorkerConfig) -> list[Choice]:
    """Returns the choices of states, from the fewest to the most."""
    drafting, slots, usual = config.drafting, config.target.sequences, USUAL_ROLLBACK_STATES
    longest, least = (drafting.max_length, drafting.min_length) if drafting else (0, 0)
    pairs = [(1, 1), (2, 2), (usual, 2), (usual, max(slots, 2)), (usual, slots + 2)]
    if drafting and drafting.is_fixed:
        pairs[3:] = [(longest, snapshots) for _, snapshots in pairs[2:]]
    else:
        pairs += [(depth, slots + 2) for depth in _DEEPER]
    has_depth = config.fitting.rollback_states and longest
    has_snapshots = config.fitting.snapshots and config.target.caches_prompts
    options = (
        Choice(
            rollback_states=min(max(depth, least), longest) if has_depth else None,
            snapshots=snapshots if has_snapshots else None,
        )
        for depth, snapshots in pairs
    )
    return list(dict.fromkeys(options))


def _slack(option: Choice, placed: WorkerConfig, budget: Budget) -> Slack:
    """Returns what an option leaves of the states' share. `placed` has the fewest states."""
    before, after = budget.needed(placed), budget.needed(option.applied(placed))
    added = {device: size - before[device] for device, size in after.items()}
    room = budget.slack(placed)
    if HOST in room:
        room[HOST] -= budget.machine.margin(HOST)
    share = 0.5 if placed.fitting.context else 1
    slack = {d: int(share * max(room.get(d, 0), 0)) - size for d, size in added.items()}
    is_fixed = placed.drafting and placed.drafting.is_fixed
    if (option.rollback_states or 0) > USUAL_ROLLBACK_STATES and not is_fixed:
        weights = sum(parts[WEIGHTS].sum() for parts in budget.sizes(placed)["target"].values())
        limit = budget.machine.workers * max(int(_SHARE_OF_WEIGHTS * weights), _FEW_BYTES)
        slack["all devices"] = limit - sum(added.values())
    return slack
