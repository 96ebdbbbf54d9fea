"""DRY, XTC, top-n-sigma and typical-p depend only on the seed and the tokens so far."""

import numpy as np
import pytest
from msgspec.structs import replace

from common.protocol.capabilities import needs_of
from common.protocol.messages import Breaker, Sampling
from common.protocol.samplers import USUAL_ORDER
from tests.support.scripted import Rig, always_wrong, babble, job, right_sometimes
from worker.sampling.noise import Gumbel
from worker.sampling.sampler import Sampler

BREAKERS = [Breaker([ord("z")], []), Breaker([ord("a")], [ord("b")])]
SAMPLERS = {
    "dry": {"dry_multiplier": 3.0, "dry_allowed_length": 1, "dry_breakers": BREAKERS},
    "xtc": {"xtc_probability": 0.5},
    "top-n-sigma": {"top_n_sigma": 0.1},
    "typical-p": {"typical_p": 0.3},
    "order": {"top_p": 0.5, "samplers": ["temperature", "top_p"]},
}
SAMPLERS["all"] = SAMPLERS["dry"] | {"xtc_probability": 0.5, "top_n_sigma": 1.0, "typical_p": 0.9}


@pytest.mark.parametrize("temperature", [0.0, 1.5])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_text_is_the_same_with_any_draft_and_after_a_failover(name, temperature):
    plain = job(max_tokens=40, seed=3, temperature=temperature)
    request = replace(plain, sampling=replace(plain.sampling, **SAMPLERS[name]))
    expected = Rig().run(request).ids
    is_greedy = temperature == 0 and name in ("top-n-sigma", "order")  # these keep the best token
    assert (expected == Rig().run(plain).ids) == is_greedy
    for draft in (always_wrong, right_sometimes(babble, 0.7)):
        assert Rig(babble, draft).run(request).ids == expected
    assert Rig(speculate="auto").run(replace(request, prediction=expected)).ids == expected
    twin = Rig(babble, babble).run(request)
    assert twin.ids == expected
    assert twin.ending.timings.accepted == twin.ending.timings.proposed > 0
    for cut in (1, 23):
        assert Rig().run(replace(request, written=expected[:cut])).ids == expected[cut:]


def test_xtc_acts_at_its_share_of_positions_whatever_token_the_noise_favours():
    logits = np.log(np.float32([0.5, 0.3, 0.2]))
    sampler = Sampler(Sampling(temperature=1.0, xtc_probability=0.3, xtc_threshold=0.25), 1)
    picks = [sampler.pick(logits, [0] * position) for position in range(1, 4001)]
    expected = 0.7 * np.array([0.5, 0.3, 0.2]) + 0.3 * np.array([0, 0.6, 0.4])
    assert np.bincount(picks) / len(picks) == pytest.approx(expected, abs=0.025)


def test_among_very_many_survivors_the_pick_and_the_draft_are_still_the_noisy_best():
    logits = np.random.default_rng(0).normal(0, 1, 20_000).astype(np.float32)
    logits[::7] = -np.inf
    for seed in range(20):
        sampler = Sampler(Sampling(seed=seed, temperature=2.0, typical_p=0.9), 1)
        row = sampler.distribution(logits, [0], [])
        assert np.isfinite(row).sum() > 10_000
        best = (row + Gumbel(seed, 1).of(np.arange(len(row)))).argmax()
        assert sampler.pick(logits, [0]) == sampler.draft(logits, [0], [])[0] == best


@pytest.mark.parametrize("others", [{}, {"top_n_sigma": 1.0, "typical_p": 0.5}])
def test_the_only_token_allowed_is_picked_however_long_the_repetition(others):
    sampling = Sampling(dry_multiplier=1.0, dry_base=100.0, dry_penalty_last_n=9999, **others)
    assert Sampler(sampling, 1).pick(np.float32([-np.inf, 0, -np.inf]), [1] * 5000) == 1


@pytest.mark.parametrize(
    ("fields", "needs"),
    [
        ({"dry_multiplier": 0.8}, {"dry"}),
        ({"dry_multiplier": 0.8, "dry_penalty_last_n": 0}, set()),
        ({"xtc_probability": 0.5}, {"sampler_chain"}),
        ({"xtc_probability": 0.5, "xtc_threshold": 1.0, "top_n_sigma": 0.0, "min_keep": 1}, set()),
        ({"typical_p": 0.5}, {"sampler_chain"}),
        ({"top_n_sigma": 1.0}, {"sampler_chain"}),
        ({"top_k": 4, "samplers": USUAL_ORDER}, set()),
        ({"top_k": 4, "samplers": ["xtc", "top_k", "dry", "temperature"]}, set()),
        ({"top_k": 4, "samplers": ["temperature"]}, {"sampler_chain"}),
    ],
)
def test_a_job_needs_a_capability_only_for_a_sampler_that_has_an_effect(fields, needs):
    assert needs_of(job(**fields)) == needs
