"""The sampler and its noise."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from common.protocol.messages import Sampling
from tests.support.scripted import SIZE, Rig, job
from worker.sampling.noise import GROUP_SIZE, Gumbel
from worker.sampling.sampler import Sampler

PROBABILITIES = np.array([0.04, 0.5, 0.06, 0.25, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


def chi_square_limit(degrees):
    """The 99.9th percentile, by Wilson and Hilferty's approximation."""
    return degrees * (1 - 2 / (9 * degrees) + 3.09 * (2 / (9 * degrees)) ** 0.5) ** 3


def chi_square(counts, expected):
    total = sum(counts.values())
    return sum((counts[key] - total * p) ** 2 / (total * p) for key, p in expected.items())


def pick(logits=LOGITS, tokens=(0,), prompt_length=1, **sampling):
    return Sampler(Sampling(**sampling), prompt_length).pick(np.float32(logits), list(tokens))


@pytest.mark.parametrize(
    ("sampling", "survivors"),
    [
        ({"temperature": 1.0}, [0, 1, 2, 3, 4]),
        ({"temperature": 0.6, "top_k": 3}, [1, 3, 4]),
        ({"temperature": 2.0, "top_p": 0.7}, [1, 3]),
        ({"temperature": 1.0, "min_p": 0.1}, [1, 2, 3, 4]),
        # Top-p counts within the top k: 0.75 of 0.9 is more than 0.8 of it.
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.8}, [1, 3]),
    ],
)
def test_picks_follow_the_truncated_softmax(sampling, survivors):
    counts = Counter(pick(seed=seed, **sampling) for seed in range(4000))
    weights = PROBABILITIES[survivors] ** (1 / sampling["temperature"])
    expected = dict(zip(survivors, weights / weights.sum(), strict=True))
    assert sorted(counts) == survivors
    assert chi_square(counts, expected) < chi_square_limit(len(survivors) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("speculate", [3, "auto"])
def test_replies_follow_the_targets_distribution_under_a_bad_drafter(speculate):
    """The target is a Markov chain over three tokens, and the drafter likes its rarest moves."""
    chain = np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.5, 0.15, 0.35]])

    def model(table):
        return lambda context: np.r_[np.log(table[context[-1]]), np.full(SIZE - 3, -np.inf)]

    rig = Rig(model(chain), model(1 / chain**2), speculate=speculate, cost=lambda size: 1.0)
    results = [
        rig.run(job(str(seed), [0], max_tokens=4, temperature=1.0, seed=seed))
        for seed in range(3000)
    ]
    expected = {
        path: np.prod([chain[a, b] for a, b in zip((0, *path), path, strict=False)])
        for path in product(range(3), repeat=4)
    }
    counts = Counter(tuple(result.ids) for result in results)
    assert chi_square(counts, expected) < chi_square_limit(len(expected) - 1)
    proposed = sum(result.ending.timings.proposed for result in results)
    accepted = sum(result.ending.timings.accepted for result in results)
    assert 500 < accepted < proposed / 2


def test_a_tokens_noise_depends_on_seed_and_position_and_on_no_other_token():
    noise = Gumbel(1, 5).of(np.arange(50_000))
    assert list(Gumbel(1, 5).of(np.array([40_000, 3]))) == [noise[40_000], noise[3]]
    for seed, position in [(2, 5), (1, 6), (5, 1)]:
        assert abs(np.corrcoef(noise, Gumbel(seed, position).of(np.arange(50_000)))[0, 1]) < 0.02
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.02)
    assert noise.var() == pytest.approx(np.pi**2 / 6, abs=0.05)


def test_tokens_of_one_group_have_independent_noise_under_its_peak():
    noise = Gumbel(3, 4)
    groups = noise.of(np.arange(20_000 * GROUP_SIZE)).reshape(-1, GROUP_SIZE)
    assert abs(np.corrcoef(groups.T) - np.eye(GROUP_SIZE)).max() < 0.035
    leaders, peaks = noise.peaks(len(groups))
    assert (leaders % GROUP_SIZE == groups.argmax(axis=1)).all()
    assert (peaks == groups.max(axis=1)).all()


def pick_the_slow_way(logits, sampling):
    ranked = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    weights = np.exp(logits[ranked].astype(np.float64) - logits.max())
    mass_before = (weights.cumsum() - weights) / weights.sum()
    kept = ranked[(mass_before <= sampling.top_p) & (weights >= sampling.min_p)]
    return kept[(logits[kept] + sampling.temperature * Gumbel(sampling.seed, 1).of(kept)).argmax()]


@pytest.mark.parametrize(
    "truncation",
    [
        {},
        {"top_p": 0.9},
        {"top_p": 0.2, "min_p": 0.001},
        {"min_p": 0.05},
        {"top_k": 40},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.05},
        {"top_k": 5000, "top_p": 0.95},
    ],
    ids=str,
)
def test_the_shortcuts_pick_what_scoring_every_token_would(truncation):
    rng = np.random.default_rng(0)
    for seed in range(150):
        logits = rng.normal(0, rng.choice([0.1, 2, 6]), rng.integers(9000, 20_000))
        logits = logits.astype(np.float32)
        logits[rng.integers(len(logits), size=500)] = -np.inf
        logits[-1 - seed % 3] = logits.max() + rng.normal()  # past the last whole group
        sampling = Sampling(seed=seed, temperature=rng.choice([0.3, 1, 5]), **truncation)
        assert Sampler(sampling, 1).pick(logits, [0]) == pick_the_slow_way(logits, sampling)


@pytest.mark.parametrize("sampling", [{"top_k": 40}, {}, {"top_p": 0.9}, {"temperature": 0}])
def test_a_drafter_with_the_targets_logits_drafts_the_targets_pick(sampling):
    logits = np.random.default_rng(0).normal(0, 3, 10_000).astype(np.float32)
    for seed in range(100):
        sampler = Sampler(Sampling(**{"seed": seed, "temperature": 1.2} | sampling), 1)
        assert sampler.draft(logits, [0], [7])[0] == sampler.pick(logits, [0, 7])


@pytest.mark.parametrize("sampling", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_the_tightest_truncation_leaves_the_best_token(sampling):
    assert {pick(temperature=5.0, seed=seed, **sampling) for seed in range(50)} == {1}


def test_bias_and_bans_move_the_pick_and_leave_the_logits_alone():
    logits = LOGITS.copy()
    assert Sampler(Sampling(logit_bias={0: 3.0}), 1).pick(logits, [0]) == 0
    assert Sampler(Sampling(banned=[1]), 1, banned=[3]).pick(logits, [0]) == 4
    assert (logits == LOGITS).all()


def test_presence_and_frequency_count_the_reply_alone():
    logits = [1.0, 0.0]
    assert pick(logits, [0, 0, 0], prompt_length=3, presence_penalty=2.0) == 0
    assert pick(logits, [1, 0], presence_penalty=1.1) == 1
    assert pick(logits, [1, 0, 0, 0], presence_penalty=0.4) == 0
    assert pick(logits, [1, 0, 0], frequency_penalty=0.4) == 0
    assert pick(logits, [1, 0, 0, 0], frequency_penalty=0.4) == 1


@pytest.mark.parametrize("logits", [[3.0, 2.0, -99], [-2.0, -3.0, -99]])
def test_the_repeat_penalty_lowers_recent_tokens_of_either_sign(logits):
    assert pick(logits, [0, 2], prompt_length=2, repeat_penalty=2.0) == 1
    assert pick(logits, [0, 2], prompt_length=2, repeat_penalty=2.0, repeat_last_n=1) == 0


def test_a_greedy_draft_token_is_as_confident_as_its_probability():
    assert Sampler(Sampling(), 1).draft(LOGITS, [0], []) == (1, pytest.approx(0.5))
