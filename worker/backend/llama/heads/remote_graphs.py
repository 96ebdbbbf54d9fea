"""Keeps a head and its target from asking an RPC server for a graph that it has forgotten.

A server keeps each graph for reuse, but drops them all when any buffer is freed, and hangs up on a
client that then asks for one. A context frees its compute buffer when that must grow, and rebuilds
only its own graph. So on RPC devices a head never reuses a graph, and the target's is rebuilt
whenever the head has freed something.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import llama_cpp

from worker.backend.llama import rpc

_NO_REUSE = "LLAMA_GRAPH_REUSE_DISABLE"  # a context reads it once, when it is made
_offsets = count(1)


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


def rebuild_graph(target: llama_cpp.llama_context_p) -> None:
    """Makes the target's next pass build its graph again, and frees nothing. A graph is reused only
    at the same offset of MTP layers, which means nothing else to a target."""
    llama_cpp.llama_set_nextn_layer_offset(target, next(_offsets))
