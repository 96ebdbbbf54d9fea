"""The samplers give the distribution that llama.cpp's own give, on seeded logits and texts."""

import ctypes

import llama_cpp
import numpy as np
import pytest

from common.protocol.defaults import DRY_BREAKERS
from common.protocol.messages import Sampling
from common.protocol.samplers import USUAL_ORDER
from gateway.prompt.breakers import find_breakers
from tests.support.scripted_worker import load_vocabulary
from worker.sampling.noise import Gumbel
from worker.sampling.sampler import Sampler

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def llama_sampler(name, s, size, vocabulary, breakers):
    if name == "dry":
        texts = (ctypes.c_char_p * len(breakers))(*map(str.encode, breakers))
        numbers = s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n
        vocab = vocabulary and vocabulary._vocab
        return llama_cpp.llama_sampler_init_dry(vocab, *numbers, texts, len(breakers))
    kind, *arguments = {
        "penalties": ("penalties", size, s.repeat_last_n, s.repeat_penalty, 0.0, 0.0),
        "top_n_sigma": ("top_n_sigma", s.top_n_sigma),
        "top_k": ("top_k", s.top_k),
        "typ_p": ("typical", s.typical_p, s.min_keep),
        "top_p": ("top_p", s.top_p, s.min_keep),
        "min_p": ("min_p", s.min_p, s.min_keep),
        "xtc": ("xtc", s.xtc_probability, s.xtc_threshold, s.min_keep, 1),
        "temperature": ("temp", s.temperature),
    }[name]
    return getattr(llama_cpp, f"llama_sampler_init_{kind}")(*arguments)


@pytest.fixture
def llama_chain(cleanup):
    """Builds llama.cpp's chain, as a function from logits and a text to the logits that remain."""

    def build(sampling, size, vocabulary=None, breakers=()):
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        cleanup.callback(llama_cpp.llama_sampler_free, chain)
        for name in sampling.samplers or USUAL_ORDER:
            sampler = llama_sampler(name, sampling, size, vocabulary, breakers)
            llama_cpp.llama_sampler_chain_add(chain, sampler)

        def apply(logits, tokens):
            llama_cpp.llama_sampler_reset(chain)
            for token in tokens:
                llama_cpp.llama_sampler_accept(chain, token)
            data = np.zeros(size, CANDIDATE)
            data["id"], data["logit"] = np.arange(size), logits
            pointer = data.ctypes.data_as(llama_cpp.llama_token_data_p)
            array = llama_cpp.llama_token_data_array(pointer, size, -1, False)
            llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
            skipped = (ctypes.addressof(array.data.contents) - data.ctypes.data) // data.itemsize
            left, row = data[skipped : skipped + array.size], np.full(size, -np.inf)
            row[left["id"]] = left["logit"]
            return row

        return apply

    return build


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()


DRY = {"dry_multiplier": 0.8, "dry_allowed_length": 1}
ALL = DRY | {"repeat_penalty": 1.2, "top_n_sigma": 2.5, "top_k": 40, "typical_p": 0.9}
ALL |= {"top_p": 0.9, "min_p": 0.02, "xtc_probability": 1.0}


@pytest.mark.parametrize(
    "fields",
    [
        {"top_n_sigma": 1.0},
        {"top_n_sigma": 0.5, "top_k": 5, "temperature": 3.0},
        {"typical_p": 0.5},
        {"typical_p": 0.0, "top_k": 40},
        {"typical_p": 0.2, "top_k": 40, "temperature": 0.0},
        {"typical_p": 0.1, "top_p": 0.1, "min_p": 0.9, "min_keep": 3},
        {"xtc_probability": 1.0},
        {"xtc_probability": 1.0, "xtc_threshold": 0.05, "min_p": 0.02, "temperature": 0.0},
        {"xtc_probability": 1.0, "xtc_threshold": 0.51},
        {"xtc_probability": 1.0, "top_k": 4, "min_keep": 3},
        DRY | {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
        ALL,
        ALL | {"samplers": USUAL_ORDER[::-1]},
        ALL | {"samplers": ["top_k", "top_p", "min_p", "temperature", "dry", "typ_p", "xtc"]},
        ALL | {"samplers": ["top_p", "top_p", "penalties"]},
        ALL | {"samplers": ["temperature", "xtc"], "temperature": 0.0},
    ],
    ids=lambda fields: " ".join(f"{name}={value}" for name, value in fields.items())[-70:],
)
def test_the_same_tokens_survive_with_the_same_probabilities(llama_chain, fields):
    rng, size, fields = np.random.default_rng(0), 300, {"temperature": 0.7} | fields
    theirs = llama_chain(Sampling(**fields), size)
    for seed in range(60):
        logits = rng.normal(0, rng.choice([1, 2, 4]), size).astype(np.float32)
        tokens = rng.choice(np.argsort(logits)[-4:], 30).tolist()
        expected, sampler = theirs(logits, tokens), Sampler(Sampling(seed=seed, **fields), 20)
        ours = sampler.distribution(logits, tokens[:27], tokens[27:])
        assert (np.isfinite(ours) == np.isfinite(expected)).all()
        assert softmax(ours) == pytest.approx(softmax(expected), abs=1e-5)
        winner = (expected + Gumbel(seed, len(tokens)).of(np.arange(size))).argmax()
        assert sampler.pick(logits, tokens[:27], tokens[27:]) == winner


@pytest.mark.parametrize(
    ("fields", "breakers"),
    [
        ({}, DRY_BREAKERS),
        ({"dry_allowed_length": 0, "dry_penalty_last_n": 9}, DRY_BREAKERS),
        ({"dry_allowed_length": 4, "dry_base": 1.0, "dry_penalty_last_n": 4096}, ()),
        ({"dry_base": 1.1, "dry_penalty_last_n": 200}, ("cat sat", "t on the", "<|im_end|>", "")),
    ],
    ids=str,
)
def test_dry_lowers_the_same_tokens_by_as_much(llama_chain, small_model, fields, breakers):
    vocabulary, rng = load_vocabulary(small_model)[1], np.random.default_rng(1)
    found, size = find_breakers(breakers, vocabulary), vocabulary.size
    sampling = Sampling(temperature=1.0, dry_multiplier=0.8, dry_breakers=found, **fields)
    theirs = llama_chain(sampling, size, vocabulary, breakers)
    phrases = [
        " the cat sat",
        " on the mat",
        " and",
        " and and",
        "\n",
        ' "so":',
        "<|im_end|>",
        "🦦",
    ]
    logits, penalized = np.zeros(size, np.float32), 0
    for _ in range(60):
        text = "".join(rng.choice(phrases, 40, p=[0.3, 0.3, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05]))
        tokens = vocabulary.tokenize(text, parse_control=True)[: -rng.integers(1, 4)]
        expected = theirs(logits, tokens)
        ours = Sampler(sampling, 5).distribution(logits, tokens[:-2], tokens[-2:])
        np.testing.assert_allclose(ours, expected, rtol=1e-4)
        penalized += expected.any()
    assert penalized > 10


def test_a_breaker_of_one_character_in_several_tokens_ends_a_repetition(small_model):
    """Here llama.cpp differs: it tokenizes the character's last bytes alone, and never matches."""
    vocabulary = load_vocabulary(small_model)[1]
    tokens = vocabulary.tokenize("so🦦 it goes, so🦦 it", parse_control=False)
    logits = np.zeros(vocabulary.size, np.float32)
    for breakers, is_penalized in (([], True), (["🦦"], False)):
        found = find_breakers(breakers, vocabulary)
        sampler = Sampler(Sampling(temperature=1.0, dry_multiplier=1.0, dry_breakers=found), 1)
        assert sampler.distribution(logits, tokens, []).any() == is_penalized
