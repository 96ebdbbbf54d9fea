"""Products with F16 weights against exact ones, on every instruction set that this CPU has."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from worker.backend.llama.kernels import multiplying_halves


@pytest.fixture
def multiply(graph, kernels):
    def multiply(weights, tokens, threads=2):
        data = graph.tensor(weights.view(np.uint8), GGMLQuantizationType.F16)
        for name in kernels.instruction_sets:
            kernels.use(name)
            product = graph.apply("mul_mat", data, graph.tensor(tokens))
            yield graph.compute(product, threads).reshape(len(tokens), -1)

    with multiplying_halves():
        yield multiply


def assert_close(result, weights, tokens):
    """The error is a share of the two lengths. Rounding gives about 1e-5 of them."""
    weights, tokens = weights.astype(np.float64), tokens.astype(np.float64)
    lengths = np.outer(np.linalg.norm(tokens, axis=1), np.linalg.norm(weights, axis=1))
    assert (np.abs(result - tokens @ weights.T) <= 2e-4 * lengths).all()


def test_any_shape_on_any_threads(multiply):
    rng = np.random.default_rng(0)
    for count in (*range(1, 18), 129):
        rows, columns = rng.choice([1, 7, 16, 33, 95, 160]), 32 * rng.integers(1, 50)
        weights = rng.standard_normal((rows, columns)).astype(np.float16)
        tokens = rng.standard_normal((count, columns), np.float32)
        for result in multiply(weights, tokens, threads=int(rng.integers(1, 8))):
            assert_close(result, weights, tokens)


def test_parallel_vectors_outliers_and_values_beyond_f16_do_not_overflow(multiply):
    noise, ones = np.random.default_rng(0).standard_normal(128), np.ones(128)
    spike = np.where(np.arange(128) == 5, 60000, noise)
    weights = np.array([ones, -65504 * ones, 0 * ones, noise, spike, 1e-7 * ones], np.float16)
    tokens = np.vstack([weights.astype(np.float32) * scale for scale in (1, -1e9, 1e-9)])
    for result in multiply(weights, tokens):
        assert_close(result, weights, tokens)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damage_shows_in_its_own_token_and_row_alone(multiply, damage):
    weights, tokens = np.ones((3, 64), np.float16), np.ones((3, 64), np.float32)
    weights[2, 40] = tokens[1, 9] = damage
    for result in multiply(weights, tokens):
        assert np.isfinite(result).tolist() == [[1, 1, 0], [0, 0, 0], [1, 1, 0]]
