"""Keeps contexts that share an RPC server from asking it for a graph that it has forgotten.

A server keeps each graph for reuse, but drops them all when any buffer is freed, and hangs up on a
client that then asks for one. A context or a projector frees its compute buffer when that must
grow, and rebuilds only its own graph. So the other contexts are made to rebuild theirs. A head
cannot be made to, and so never reuses a graph on RPC devices.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import llama_cpp

from worker.backend.llama import rpc

_NO_REUSE = "LLAMA_GRAPH_REUSE_DISABLE"  # a context reads it once, when it is made


@dataclass
class _Tracked:
    size: Callable[[], int]  # of its compute buffers
    reuses_graphs: bool
    last_size: int = -1


_contexts: dict[llama_cpp.llama_context_p, _Tracked] = {}
_offsets = count(1)


@contextmanager
def tracked(
    context: llama_cpp.llama_context_p, size: Callable[[], int], *, reuses_graphs: bool = True
) -> Iterator[None]:
    """Watches a new context inside the block, if there are RPC devices."""
    rebuild_graphs()
    if rpc.devices():
        _contexts[context] = _Tracked(size, reuses_graphs)
    try:
        yield
    finally:
        _contexts.pop(context, None)


def after_pass(context: llama_cpp.llama_context_p) -> None:
    """Has all graphs rebuilt if this context's pass has replaced a buffer."""
    own = _contexts.get(context) if len(_contexts) > 1 else None
    if own and (size := own.size()) != own.last_size:
        own.last_size = size
        rebuild_graphs()


def rebuild_graphs() -> None:
    """Makes each context's next pass build its graph again, and frees nothing. A graph is reused
    only at the same offset of MTP layers, which means nothing else to a whole model."""
    for context, each in _contexts.items():
        if each.reuses_graphs:
            llama_cpp.llama_set_nextn_layer_offset(context, next(_offsets))


@contextmanager
def without_graph_reuse() -> Iterator[None]:
    """Applies to the contexts that are made inside it, if there are RPC devices."""
    if not rpc.devices() or _NO_REUSE in os.environ:
        yield
        return
    os.environ[_NO_REUSE] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_REUSE]
