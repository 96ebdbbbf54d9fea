"""The attention kernel against the reference, on every instruction set that this CPU has."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from benchmarks.kernels.graph import ggml
from tests.worker.backend.kernels import reference

F16, Q8_0 = GGMLQuantizationType.F16, GGMLQuantizationType.Q8_0
each_cache = pytest.mark.parametrize(
    "types", [(F16, F16), (Q8_0, Q8_0), (Q8_0, F16)], ids=["f16", "q8_0", "mixed"]
)
# llama.cpp rounds its queries, and is off by ten times as much. So this shows whose kernel ran.
TOLERANCE = 2e-5


def mask_of(sees):
    return np.where(sees, 0, -np.inf).astype(np.float16)


def causal(tokens, cells, window=10**9):
    distance = np.arange(cells - tokens, cells)[:, None] - np.arange(cells)
    return mask_of((distance >= 0) & (distance < window))


def slots(rng, lengths, cells, prefix):
    """Returns a mask for slots that share a prefix, with their other cells scattered at random."""
    owners = rng.integers(-1, len(lengths), cells)
    rows = []
    for slot, length in enumerate(lengths):
        own = np.flatnonzero((owners == slot) | (np.arange(cells) < prefix))
        rows += [np.isin(np.arange(cells), own[: len(own) - n]) for n in reversed(range(length))]
    return mask_of(np.array(rows))


class Case:
    """Queries and a cache, laid out as in llama.cpp: a token's or a cell's heads lie together."""

    def __init__(self, graph, types, tokens, cells, heads=(6, 2), sizes=(64, 64), slices=1, gain=1):
        rng = np.random.default_rng(tokens * cells)
        self.graph, self.scale = graph, sizes[0] ** -0.5
        queries = gain * rng.standard_normal((slices, tokens, heads[0], sizes[0]), np.float32)
        self.queries, self.cache = queries.transpose(0, 2, 1, 3), []
        tensors = [graph.tensor(queries)]
        for kind, size in zip(types, sizes, strict=True):
            data = gguf.quantize(rng.standard_normal((cells, heads[1], size), np.float32), kind)
            self.cache.append(gguf.dequantize(data, kind).transpose(1, 0, 2))
            tensors.append(graph.tensor(data, kind))
        self.tensors = [graph.apply("permute", tensor, 0, 2, 1, 3) for tensor in tensors]

    def check(self, kernels, mask, threads, softcap=0.0, sinks=None, tolerance=TOLERANCE):
        expected = reference.attention(
            self.queries[0], *self.cache, mask, self.scale, softcap, sinks
        )
        arguments = *self.tensors, self.graph.tensor(mask), self.scale, 0.0, softcap
        for name in kernels.instruction_sets:
            kernels.use(name)
            result = self.graph.apply("flash_attn_ext", *arguments)
            if sinks is not None:
                ggml("flash_attn_ext_add_sinks", result, self.graph.tensor(sinks))
            found = self.graph.compute(result, threads)
            np.testing.assert_allclose(found, expected.ravel(), atol=tolerance, err_msg=name)


@each_cache
def test_causal_attention_of_any_shape_on_any_threads_equals_the_reference(graph, kernels, types):
    rng = np.random.default_rng(0)
    sizes = [(32, 32), (64, 64), (96, 96), (192, 128), (256, 256), (576, 512)]
    sizes += [(16, 16), (80, 80), (112, 48)] * (types == (F16, F16))
    for tokens in (*range(1, 15), 33, 97, 200):
        cells = tokens + int(rng.choice([0, 1, 30, 63, 64, 65, 300, 1111]))
        heads = [(1, 1), (4, 4), (9, 3), (8, 1), (14, 2)][rng.integers(5)]
        case = Case(graph, types, tokens, cells, heads, sizes[tokens % len(sizes)])
        case.check(kernels, causal(tokens, cells), threads=int(rng.integers(1, 9)))


def test_more_query_heads_than_a_window_holds_equal_the_reference(graph, kernels):
    Case(graph, (F16, F16), 3, 300, heads=(128, 1)).check(kernels, causal(3, 300), threads=4)


@each_cache
@pytest.mark.parametrize("window", [1, 5, 100])
def test_a_sliding_window_equals_the_reference(graph, kernels, types, window):
    Case(graph, types, 40, 700).check(kernels, causal(40, 700, window), threads=3)


@each_cache
@pytest.mark.parametrize("prefix", [0, 200, 980])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_unequal_drafts_on_a_shared_prefix_equal_the_reference(
    graph, kernels, types, prefix, threads
):
    mask = slots(np.random.default_rng(prefix), [1, 5, 2, 1, 17], 1024, prefix)
    Case(graph, types, len(mask), 1024).check(kernels, mask, threads)


def test_cells_that_no_token_sees_are_not_read(graph, kernels):
    mask = slots(np.random.default_rng(0), [3, 2], 500, 50)
    case = Case(graph, (F16, F16), len(mask), 500)
    for index, cache in enumerate(case.cache, 1):
        spoilt = cache.transpose(1, 0, 2).astype(np.float16)
        spoilt[np.isinf(mask).all(axis=0)] = np.nan
        case.tensors[index] = graph.apply("permute", graph.tensor(spoilt), 0, 2, 1, 3)
    case.check(kernels, mask, threads=2)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_softcap_and_sinks_work_with_any_mask(graph, kernels, threads, has_sinks, softcap):
    rng = np.random.default_rng(0)
    mask = mask_of(rng.random((9, 777)) < 0.95) + rng.normal(0, 3, (9, 777)).astype(np.float16)
    mask[4] = -np.inf  # a token that sees nothing gets zeros
    sinks = np.array([-200, -3, 0, 4, 12, 200], np.float32) if has_sinks else None
    Case(graph, (F16, F16), 9, 777).check(kernels, mask, threads, softcap, sinks)


@pytest.mark.parametrize("softcap", [0.0, 50.0])
def test_scores_in_the_thousands_do_not_overflow(graph, kernels, softcap):
    case = Case(graph, (F16, F16), 5, 600, gain=2000)
    case.check(kernels, causal(5, 600), threads=3, softcap=softcap, tolerance=2e-3)


@each_cache
@pytest.mark.parametrize("threads", [1, 2, 16])
def test_slices_that_list_their_cells_equal_the_reference(graph, kernels, types, threads):
    """llama.cpp takes this form for drafts of one length. A list ends in -1s."""
    rng = np.random.default_rng(0)
    case, lengths = Case(graph, types, 4, 900, slices=3), (500, 4, 70)
    lists, masks, expected = (
        np.full((3, 512), -1, np.int32),
        np.zeros((3, 1, 4, 512), np.float16),
        [],
    )
    for index, length in enumerate(lengths):
        lists[index, :length] = cells = rng.permutation(900)[:length]
        masks[index, 0, :, :length] = mask = causal(4, length)
        cache = (each[:, cells] for each in case.cache)
        expected.append(reference.attention(case.queries[index], *cache, mask, case.scale))
    arguments = *case.tensors, graph.tensor(masks), graph.tensor(lists), case.scale, 0.0, 0.0
    for name in kernels.instruction_sets:
        kernels.use(name)
        found = graph.compute(graph.apply("flash_attn_ext_rows", *arguments), threads)
        np.testing.assert_allclose(found, np.ravel(expected), atol=TOLERANCE, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "size", "alibi"),
    [(GGMLQuantizationType.Q4_0, 64, 0.0), (F16, 40, 0.0), (F16, 64, 8.0)],
)
def test_other_caches_head_sizes_and_alibi_are_left_to_llama_cpp(graph, kernels, kind, size, alibi):
    case = Case(graph, (kind, kind), 3, 256, sizes=(size, size))
    arguments = *case.tensors, graph.tensor(causal(3, 256)), case.scale, alibi, 0.0
    ours = graph.compute(graph.apply("flash_attn_ext", *arguments), threads=2)
    kernels.use(None)
    stock = graph.compute(graph.apply("flash_attn_ext", *arguments), threads=2)
    assert ours.tobytes() == stock.tobytes()
