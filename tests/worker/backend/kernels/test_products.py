"""The matrix product kernels against the reference, on every instruction set that this CPU has."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from benchmarks.kernels.graph import random_weights
from benchmarks.kernels.products import TYPES
from tests.worker.backend.kernels import reference

each_type = pytest.mark.parametrize("kind", [GGMLQuantizationType[n] for n in TYPES], ids=TYPES)
Q8_0 = GGMLQuantizationType.Q8_0


def block_of(kind):
    return GGML_QUANT_SIZES[kind][0]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def multiply(graph, kernels, data, kind, tokens, threads=2, experts=None):
    """Returns the product, after checking that all instruction sets agree on it to the bit."""
    arguments = [graph.weights(data, kind), graph.tensor(tokens)]
    assert graph.is_repacked(arguments[0])
    arguments += [] if experts is None else [graph.tensor(experts)]
    results = []
    for name in kernels.instruction_sets:
        kernels.use(name)
        product = graph.apply("mul_mat" if experts is None else "mul_mat_id", *arguments)
        result = graph.compute(product, threads).reshape(-1, data.shape[-2])
        results.append(np.where(np.isfinite(result), result, np.nan))
        np.testing.assert_array_equal(results[-1], results[0], err_msg=name)
    return results[0]


def assert_within(result, expected, bound):
    assert np.isfinite(expected).all()
    assert (np.abs(result.reshape(expected.shape) - expected) <= bound).all()


@each_type
def test_products_of_any_shape_on_any_threads_equal_the_reference(graph, kernels, kind):
    rng = np.random.default_rng(kind)
    for count in (*range(1, 20), 31, 64, 129, 300):
        rows = int(rng.choice([1, 7, 16, 17, 32, 33, 95, 160, 1031]))
        columns = block_of(kind) * int(rng.integers(1, 12))
        data, tokens = random_weights(kind, (rows, columns), count), normal(rng, count, columns)
        result = multiply(graph, kernels, data, kind, tokens, threads=int(rng.integers(1, 8)))
        assert_within(result, *reference.product(data, kind, tokens))


def with_scales(data, kind, rng):
    """Gives random bytes extreme but finite scales, which makes them valid weights."""
    blocks = data.reshape(-1, GGML_QUANT_SIZES[kind][1])
    if kind.name == "MXFP4":
        blocks[:, 0] = rng.choice([100, 127, 140], len(blocks))
        return data
    places = {"Q6_K": [208], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q5_1": [0, 2]}.get(kind.name, [0])
    for place in places:
        scales = rng.choice([0, 6e-8, -1, 0.01, 65504, -65504], (len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = scales.view(np.uint8)
    return data


@each_type
def test_extreme_weights_and_activations_do_not_overflow(graph, kernels, kind):
    rng = np.random.default_rng(kind)
    block, size = GGML_QUANT_SIZES[kind]
    data = rng.integers(0, 256, (64, 3 * size), np.uint8)
    for row, byte in enumerate((0x00, 0xFF, 0x7F, 0x80, 0x77)):
        data[4 * row : 4 * row + 4] = byte
    data = with_scales(data, kind, rng)
    ones, noise = np.ones(3 * block, np.float32), normal(rng, 3 * block)
    spike = np.where(np.arange(3 * block) == 5, np.float32(1e9), noise)
    tokens = np.array([ones, -ones, 0 * ones, np.sign(noise), spike, 1e20 * noise, 1e-20 * noise])
    tokens = np.vstack([tokens, 1e-42 * ones])
    assert_within(
        multiply(graph, kernels, data, kind, tokens), *reference.product(data, kind, tokens)
    )


@each_type
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_a_damaged_activation_shows_in_its_own_token_alone(graph, kernels, kind, damage):
    tokens = normal(np.random.default_rng(0), 3, 512)
    tokens[1, 300] = damage
    result = multiply(graph, kernels, random_weights(kind, (40, 512)), kind, tokens)
    assert np.isfinite(result).mean(axis=1).tolist() == [1, 0, 1]


@each_type
def test_a_tokens_product_is_the_same_to_the_bit_in_any_pass(graph, kernels, kind):
    rng = np.random.default_rng(kind)
    data, tokens = random_weights(kind, (70, 768)), normal(rng, 270, 768)
    together = multiply(graph, kernels, data, kind, tokens)
    for count in (*range(1, 18), 100):
        chosen = rng.choice(len(tokens), count)
        some = multiply(graph, kernels, data, kind, tokens[chosen], threads=1 + count % 5)
        assert some.tobytes() == together[chosen].tobytes()


@each_type
@pytest.mark.parametrize("is_shared", [True, False], ids=["up", "down"])
def test_each_token_is_multiplied_by_its_own_experts(graph, kernels, kind, is_shared):
    rng = np.random.default_rng(kind)
    data, used = random_weights(kind, (7, 64, 512)), 3
    for count, threads in ((1, 2), (2, 1), (5, 5), (400, 3)):
        experts = rng.integers(-1, 6, (count, used), np.int32)  # -1 is none, and 6 stays idle
        tokens = normal(rng, count, 1 if is_shared else used, 512)
        result = multiply(graph, kernels, data, kind, tokens, threads, experts)
        flat = np.broadcast_to(tokens, (count, used, 512)).reshape(-1, 512)
        expected, bound = reference.product(data, kind, flat)
        picks = experts.ravel(), np.arange(count * used)
        is_routed = experts.reshape(-1, 1) >= 0
        assert_within(result, expected[picks] * is_routed, bound[picks] * is_routed)


def test_a_stack_of_matrices_is_broadcast_over_strided_tokens(graph, kernels):
    """As in latent attention, where each head has a matrix."""
    rng = np.random.default_rng(0)
    data, tokens = random_weights(Q8_0, (2, 3, 32, 96)), normal(rng, 4, 5, 6, 96)
    by_head = graph.apply("permute", graph.tensor(tokens), 0, 2, 1, 3)
    weights = graph.weights(data, Q8_0)
    assert graph.is_repacked(weights)
    result = graph.compute(graph.apply("mul_mat", weights, by_head), threads=3)
    repeated = data.repeat(2, axis=0).repeat(2, axis=1)
    assert_within(result, *reference.product(repeated, Q8_0, tokens.transpose(0, 2, 1, 3)))


@pytest.mark.parametrize(
    ("kind", "shape"), [(GGMLQuantizationType.Q3_K, (32, 256)), (Q8_0, (2, 40, 256))]
)
def test_other_types_and_stacks_of_odd_matrices_are_left_to_llama_cpp(graph, kind, shape):
    data, tokens = (
        random_weights(kind, shape),
        normal(np.random.default_rng(0), *shape[:-2], 3, 256),
    )
    weights = graph.weights(data, kind)
    assert not graph.is_repacked(weights)
    result = graph.compute(graph.apply("mul_mat", weights, graph.tensor(tokens)), threads=2)
    expected, _ = reference.product(data, kind, tokens)
    np.testing.assert_allclose(result, expected.ravel(), atol=0.1)
