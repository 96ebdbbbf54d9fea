"""What the kernels compute, in plain NumPy and at double precision."""

import gguf
import numpy as np


def rounded(activations, block):
    """Rounds activations to 255 levels between each block's largest magnitude and its negative."""
    blocks = activations.reshape(*activations.shape[:-1], -1, block)
    largest = np.abs(blocks).max(axis=-1, keepdims=True)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 1e-30)
    levels = np.rint(blocks * inverse).astype(np.float64)
    return (levels * (largest / np.float32(127))).reshape(activations.shape)


def product(data, kind, activations):
    """Returns the product, and for each number a bound on its error in single precision."""
    block = gguf.GGML_QUANT_SIZES[kind][0]
    weights = gguf.dequantize(data, kind).astype(np.float64)
    tokens = rounded(activations, block)
    # An offset cancels part of a block's sum, so the bound takes every weight as its largest.
    largest = np.abs(weights).reshape(*weights.shape[:-1], -1, block).max(axis=-1)
    sizes = np.abs(tokens).reshape(*tokens.shape[:-1], -1, block).sum(axis=-1)
    return tokens @ weights.mT, 1e-6 * sizes @ largest.mT


def attention(queries, keys, values, mask, scale, softcap=0.0, sinks=None):
    """Takes (head, token or cell, size), and a mask of (token, cell). Gives (token, head, size)."""
    group = len(queries) // len(keys)
    keys, values = (np.repeat(each, group, axis=0).astype(np.float64) for each in (keys, values))
    scores = scale * queries.astype(np.float64) @ keys.mT
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores += mask
    sink = np.full(len(queries), -np.inf) if sinks is None else sinks
    largest = np.maximum(scores.max(axis=-1, keepdims=True, initial=-1e300), sink[:, None, None])
    weights = np.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sink[:, None, None] - largest)
    return (weights @ values / np.where(total, total, 1)).transpose(1, 0, 2)
