"""Divides a model's layers among GPUs by arithmetic alone, from an estimate of each layer's size.

llama.cpp offloads the last layers, and gives each GPU a run of them in order.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from worker.backend.llama.footprint import Layers


class Offload(NamedTuple):
    gpu_layers: int  # as -ngl
    host_experts: int  # as -ncmoe


class Layout(NamedTuple):
    offload: Offload
    counts: tuple[int, ...]  # of layers, on each GPU


def offloads(layers: Layers, gpu_layers: int | None, *, moves_experts: bool) -> list[Offload]:
    """The ways to offload a model, the quickest first. Experts go to the host before whole layers
    do, since a token reads only a few of them. `gpu_layers` is None if it may be chosen."""
    count = len(layers.weights)
    if gpu_layers is not None:
        return [Offload(count if gpu_layers < 0 else min(gpu_layers, count), 0)]
    with_experts = [n for n, size in enumerate(layers.experts, 1) if size and moves_experts]
    whole = [Offload(count, n) for n in (0, *with_experts)]
    return [*whole, *(Offload(n, whole[-1].host_experts) for n in reversed(range(count)))]


@dataclass(frozen=True)
class Estimate:
    layers: Layers
    # The KV of all the layers before a given one, where a dry run has shown it. Layers of a hybrid
    # or windowed model differ in it, and those between two such points are taken to be alike.
    kv_before: Mapping[int, int]
    proportions: Sequence[float] | None = None  # -ts, if it was given

    def corrected(self, layout: Layout, kv_by_gpu: Sequence[int]) -> "Estimate":
        """Learns from the KV that a dry run of a layout has put on each GPU."""
        known, layer = dict(self.kv_before), len(self.layers.weights)
        size = known[layer]
        for count, kv_bytes in zip(reversed(layout.counts), reversed(kv_by_gpu), strict=True):
            layer, size = layer - count, size - kv_bytes
            known.setdefault(layer, size)
        return replace(self, kv_before=known)

    def best(self, choices: Sequence[Offload], room: Sequence[int]) -> Layout:
        """The first of the choices that fits in each GPU's room, or else the last."""
        first = bisect_left(choices, True, key=lambda each: bool(self._fill(each, room)))
        offload = choices[min(first, len(choices) - 1)]
        return Layout(offload, self._balanced(offload, room))

    def bytes_of(self, layout: Layout) -> list[int]:
        """What the layers take on each GPU."""
        sizes, ends = self._sizes(layout.offload), list(accumulate(layout.counts, initial=0))
        return [sum(sizes[start:end]) for start, end in pairwise(ends)]

    def _sizes(self, offload: Offload) -> list[int]:
        """The bytes of each offloaded layer."""
        sizes = list(self._with_kv)
        for n in range(offload.host_experts):
            sizes[n] -= self.layers.experts[n]
        return sizes[len(sizes) - offload.gpu_layers :]

    @cached_property
    def _with_kv(self) -> list[int]:
        sizes = list(self.layers.weights)
        for (start, before), (end, after) in pairwise(sorted(self.kv_before.items())):
            blocks = [n for n in range(start, min(end, len(sizes) - 1)) if sizes[n]]
            for n in blocks:
                sizes[n] += (after - before) // len(blocks)
        return sizes

    def _balanced(self, offload: Offload, room: Sequence[int]) -> tuple[int, ...]:
        """The counts that leave the most to spare for each layer, and so for a longer context."""
        if self.proportions:
            return self._in_proportion(offload.gpu_layers, len(room))
        # Where the layers do not fit, this is negative, and the GPUs share what lacks.
        extras = range(-sum(self._sizes(offload)) - 1, max(*room, 0) + 1)
        room = [max(size, 0) for size in room]
        most = bisect_left(extras, True, key=lambda extra: not self._fill(offload, room, extra))
        return self._fill(offload, room, extras[most - 1])

    def _fill(self, offload: Offload, room: Sequence[int], extra: int = 0) -> tuple[int, ...]:
        """Fills the GPUs from the last, with `extra` bytes added to each layer. Returns each one's
        count of layers, or nothing if some are left over."""
        if self.proportions:
            given = self._in_proportion(offload.gpu_layers, len(room))
            taken = zip(self.bytes_of(Layout(offload, given)), room, strict=True)
            return given if all(not size or size <= spare for size, spare in taken) else ()
        sizes, counts = self._sizes(offload), [0] * len(room)
        for gpu, spare in reversed(list(enumerate(room))):
            while sizes and sizes[-1] + extra <= spare:
                spare -= sizes.pop() + extra
                counts[gpu] += 1
        return () if sizes else tuple(counts)

    def _in_proportion(self, count: int, gpus: int) -> tuple[int, ...]:
        ends = list(accumulate(self.proportions or ()))
        owners = [bisect_right(ends, ends[-1] * n / count) for n in range(count)]
        return tuple(map(owners.count, range(gpus)))
