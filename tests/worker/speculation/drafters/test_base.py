"""Drafters that are added from outside, with no change to the speculator, planner or engine."""

import pytest
from msgspec.structs import replace

from tests.support.processes import metric_total
from tests.support.scripted import Rig, babble, flat_cost, job, perfect, says
from worker.speculation.drafters.base import Drafter, Price
from worker.speculation.proposal import DraftToken

ALPHABET = bytes(range(40, 120))


class Counting(Drafter):
    name = "counting"

    def propose(self, slot, after):
        last = [*slot.tokens, *after][-1]
        return (DraftToken(token, 0.9, self.name) for token in range(last + 1, 256))


class Oracle(Drafter):
    """A model that is always right, and whose pass takes so many seconds."""

    name, kind = "oracle", "local"

    def __init__(self, seconds):
        self.seconds, self.passes, self.released = seconds, 0, []

    def price(self, proposals):
        return dict.fromkeys(proposals, Price(self.seconds, self.seconds))

    def draft(self, wanted, timeout):
        self.passes += 1
        picks = {each: babble(each.slot.tokens + each.stem).argmax() for each in wanted}
        return {each: DraftToken(int(pick), 0.9, self.name) for each, pick in picks.items()}

    def release(self, slot):
        self.released.append(slot.job.id)


def accepted(rig, name):
    text = rig.engine.metrics.text()
    return metric_total(text, "spec_decode_num_accepted_tokens_total", drafter=name)


@pytest.mark.parametrize("speculate", ["auto", 7])
def test_a_new_drafter_is_one_small_class(speculate):
    rig = Rig(says(ALPHABET), speculate=speculate, cost=flat_cost, more_drafters=[Counting()])
    result = rig.run(job(max_tokens=100))
    assert result.text.encode() == ALPHABET
    assert result.steps < len(ALPHABET) / 5
    assert accepted(rig, "counting") == result.ending.timings.accepted > 60


def test_a_new_drafter_that_is_wrong_changes_no_text():
    rig = Rig(speculate=7, more_drafters=[Counting()])
    result = rig.run(job(max_tokens=100))
    assert result.ids == Rig().run(job(max_tokens=100)).ids
    assert result.ending.timings.proposed > 100


def test_a_new_drafters_tokens_carry_its_name_beside_an_origin_that_old_gateways_know():
    rig = Rig(says(ALPHABET), speculate=7, more_drafters=[Counting()])
    rig.engine.admit(replace(job(), token_origins=True))
    for _ in range(2):
        rig.engine.step()
    first = rig.engine.take_events()[-1][1].origins[0]
    assert (first.origin, first.exact_origin) == ("draft_model", "counting")


@pytest.mark.parametrize(("seconds", "pays"), [(0.005, True), (0.5, False)])
def test_the_planner_uses_a_new_model_for_all_slots_only_if_its_price_pays(seconds, pays):
    oracle, jobs = Oracle(seconds), [job(name, name.encode(), 120) for name in "ab"]
    rig, plain = Rig(speculate="auto", cost=flat_cost, more_drafters=[oracle]), Rig()
    assert rig.run(*jobs).ids == plain.run(*jobs).ids
    assert sorted(oracle.released) == ["a", "b"]
    if pays:
        assert accepted(rig, "oracle") > max(160, 1.5 * oracle.passes)
    else:
        assert oracle.passes == 0


class Useless(Oracle):
    def draft(self, wanted, timeout):
        return dict.fromkeys(wanted, DraftToken(0, 0.9, self.name))


@pytest.mark.parametrize("kind", ["local", "remote"])
@pytest.mark.parametrize("speculate", ["auto", 4])
def test_a_quick_and_useless_new_model_does_not_displace_the_draft_model(kind, speculate):
    def seconds(*more):
        rig = Rig(draft=perfect(babble), speculate=speculate, cost=flat_cost, more_drafters=more)
        rig.run(job(max_tokens=300))
        return rig.clock.now

    useless = Useless(0.001)
    useless.kind = kind
    assert seconds(useless) < 1.1 * seconds()
