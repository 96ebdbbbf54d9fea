"""Which models are loaded and unloaded, on a fake clock."""

import math
import random
from dataclasses import dataclass, field

import pytest

from paceline.up.on_demand.policy import (
    IDLE_SECONDS,
    LONGEST_TURN_SECONDS,
    PATIENCE_SECONDS,
    SHORTEST_TURN_SECONDS,
    Decision,
    Phase,
    Room,
    Usage,
    decide,
)
from paceline.up.on_demand.shares import Size, share_of

NOW = 1000.0
ROOM = Room({"CPU": 100, "GPU": 100})


def loaded(size=50, idle=0.0, since=500.0, device="CPU", **fields):
    times = {"started_at": NOW - since - 1, "loaded_at": NOW - since, "used_at": NOW - idle}
    return Usage({device: size}, **{"phase": Phase.LOADED} | times | fields)


def waiting(size=50, seconds=0.0, device="CPU", **fields):
    return Usage({device: size}, wanted_at=NOW - seconds, **fields)


def test_a_wanted_model_is_loaded_if_it_fits_and_only_one_at_a_time():
    first, second = waiting(seconds=2), waiting(seconds=1)
    assert decide([second, first, Usage({"CPU": 1})], ROOM, NOW) == Decision(load=first)
    first.phase = Phase.LOADING
    assert decide([second, first], ROOM, NOW) == Decision()


def test_an_idle_model_is_unloaded_after_its_own_time_unless_it_is_pinned():
    expired, fresh = loaded(1, idle=61, idle_limit=60), loaded(1, idle=61, idle_limit=62)
    pinned = loaded(1, idle=61, idle_limit=60, is_pinned=True)
    assert decide([expired, fresh, pinned], ROOM, NOW) == Decision(unload=[expired])


def test_the_least_recently_used_model_on_the_device_that_lacks_memory_goes():
    elsewhere = loaded(idle=90, device="GPU")
    old, recent = loaded(idle=20), loaded(idle=10)
    assert decide([elsewhere, recent, old, waiting()], ROOM, NOW) == Decision(unload=[old])


def test_a_small_model_is_spared_if_a_large_one_must_go_anyway():
    small, large = loaded(10, idle=20), loaded(80, idle=10)
    assert decide([small, large, waiting(60)], ROOM, NOW).unload == [large]


def test_the_count_of_models_is_a_limit_too():
    old = loaded(1, idle=5)
    assert decide([old, waiting(1)], Room({}, most_models=1), NOW) == Decision(unload=[old])


@pytest.mark.parametrize(
    ("waited", "since", "is_drained"),
    [(PATIENCE_SECONDS, SHORTEST_TURN_SECONDS, True), (1, 500, False), (500, 1, False)],
)
def test_a_busy_model_is_drained_once_it_has_had_its_turn_and_another_has_waited(
    waited, since, is_drained
):
    busy = loaded(100, since=since)
    assert decide([busy, waiting(seconds=waited)], ROOM, NOW).unload == [busy] * is_drained


def test_a_model_that_was_slow_to_load_has_a_longer_turn():
    busy = loaded(100, since=100, started_at=NOW - 160)
    assert decide([busy, waiting(seconds=100)], ROOM, NOW) == Decision()
    busy.used_at = later = busy.loaded_at + LONGEST_TURN_SECONDS
    assert decide([busy, waiting(seconds=100)], ROOM, later) == Decision(unload=[busy])


def test_a_draining_models_memory_is_waited_for_until_it_is_slow_and_an_idle_one_has_as_much():
    draining, other, wanted = loaded(phase=Phase.UNLOADING), loaded(), waiting(seconds=60)
    assert decide([draining, other, wanted], ROOM, NOW) == Decision()
    other.used_at, draining.drained_at = NOW - IDLE_SECONDS, NOW - 1
    assert decide([draining, other, wanted], ROOM, NOW) == Decision()
    draining.drained_at = NOW - PATIENCE_SECONDS
    assert decide([draining, other, wanted], ROOM, NOW) == Decision(unload=[other])


def test_a_later_model_goes_ahead_only_with_memory_that_the_first_does_not_need():
    busy, first = loaded(60, since=1), waiting(70, seconds=9)
    assert decide([busy, first, small := waiting(30)], ROOM, NOW) == Decision(load=small)
    assert decide([busy, first, waiting(40)], ROOM, NOW) == Decision()


def test_a_preload_displaces_nothing_and_holds_up_nothing():
    preload, small = waiting(80, seconds=9, may_displace=False), waiting(10)
    assert decide([loaded(idle=99), preload, small], ROOM, NOW) == Decision(load=small)


def test_a_model_larger_than_the_memory_is_tried_alone_but_refused_beside_a_pinned_one():
    huge = waiting(500)
    assert decide([huge], ROOM, NOW) == Decision(load=huge)
    assert decide([huge, loaded(1, is_pinned=True)], ROOM, NOW) == Decision(refuse=[huge])


STEP, LONGEST_LOAD, LONGEST_REPLY, SLOTS = 0.5, 4, 8, 2


@dataclass(eq=False)
class Simulated:
    usage: Usage
    load_seconds: float
    rate: float  # requests a second
    queue: list[float] = field(default_factory=list)  # times of arrival
    replies: list[float] = field(default_factory=list)  # times of ending
    longest_pause: float = 0.0  # in which requests waited and none was begun
    served_at: float = 0.0

    def advance(self, now, rng):
        usage = self.usage
        if rng.random() < self.rate * STEP:
            self.queue.append(now)
        self.replies = [end for end in self.replies if end > now]
        if usage.phase == Phase.LOADING and now >= usage.started_at + self.load_seconds:
            usage.phase, usage.loaded_at, usage.used_at = Phase.LOADED, now, now
        if usage.phase == Phase.UNLOADING and not self.replies:
            usage.phase = Phase.UNLOADED
        while usage.phase == Phase.LOADED and self.queue and len(self.replies) < SLOTS:
            self.queue.pop(0)
            self.replies.append(now + rng.uniform(0.1, LONGEST_REPLY))
            self.served_at = now
        if self.replies:
            usage.used_at = now
        if self.queue:
            self.longest_pause = max(self.longest_pause, now - max(self.queue[0], self.served_at))
        is_wanted = usage.phase == Phase.UNLOADED and (self.queue or usage.is_pinned)
        usage.wanted_at = (usage.wanted_at or now) if is_wanted else None


@pytest.mark.parametrize("seed", range(20))
def test_under_random_traffic_memory_is_kept_to_none_starves_and_none_thrashes(seed):
    rng = random.Random(seed)
    room = Room({"CPU": 100, "GPU": 100}, rng.choice([2, 3, math.inf]))
    models = [
        Simulated(
            Usage(
                {"CPU": rng.randint(5, 60), "GPU": rng.choice([0, rng.randint(20, 90)])},
                idle_limit=rng.choice([3, 30, math.inf]),
            ),
            load_seconds=rng.uniform(0.5, LONGEST_LOAD),
            rate=rng.choice([0.02, 0.2, 2]),
        )
        for _ in range(rng.randint(3, 6))
    ]
    if seed % 2:
        models[0].usage.needs, models[0].usage.is_pinned = {"CPU": 10, "GPU": 10}, True
    usages = [model.usage for model in models]
    for step in range(1, 1200):
        now = step * STEP
        for model in models:
            model.advance(now, rng)
        decision = decide(usages, room, now)
        assert not decision.refuse
        for usage in decision.unload:
            assert usage.phase == Phase.LOADED
            assert not usage.is_pinned
            is_idle = now - usage.used_at >= IDLE_SECONDS
            assert is_idle or now - usage.loaded_at >= SHORTEST_TURN_SECONDS
            usage.phase, usage.drained_at = Phase.UNLOADING, now
        if usage := decision.load:
            assert usage.wanted_at is not None
            usage.phase, usage.started_at = Phase.LOADING, now
        present = [usage for usage in usages if usage.phase != Phase.UNLOADED]
        assert len(present) <= room.most_models
        assert all(sum(u.needs[device] for u in present) <= 100 for device in room.capacity)
    turn = 5 * (LONGEST_LOAD + STEP) + LONGEST_REPLY + PATIENCE_SECONDS
    assert max(model.longest_pause for model in models) <= len(models) * turn


def ladder(weights, kv=(10, 20, 40, 80)):
    return [Size(1000 * size, 1000 * size, {"CPU": weights + size}) for size in kv]


def test_a_model_takes_the_memory_that_no_other_could_use_beside_it():
    size, _ = share_of(ladder(50), [Usage({"CPU": 70})], Room({"CPU": 100}))
    assert size.needs == {"CPU": 90}


def test_a_model_leaves_room_for_those_that_fit_beside_it_as_far_as_models_max_allows():
    others = [Usage({"CPU": 30})] * 2
    assert share_of(ladder(10), others, Room({"CPU": 120}))[0].needs == {"CPU": 30}
    assert share_of(ladder(10), others, Room({"CPU": 120}, 1))[0].needs == {"CPU": 90}


def test_two_models_that_fit_together_at_their_least_contexts_do_with_their_shares():
    rng, pairs = random.Random(0), 0
    for _ in range(200):
        room, ladders = Room({"CPU": 300}), [ladder(rng.randint(1, 200)) for _ in range(4)]
        least = [Usage(each[0].needs) for each in ladders]
        shares = [share_of(own, least[:n] + least[n + 1 :], room) for n, own in enumerate(ladders)]
        if room.holds(least[:2]):
            pairs += 1
            assert sum(size.needs["CPU"] + cache for size, cache in shares[:2]) <= 300
    assert pairs > 100
