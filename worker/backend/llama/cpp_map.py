"""Reads a C++ `std::map` that llama.cpp returns, whose keys and values are machine words."""

import ctypes
from collections.abc import Iterator


class Map(ctypes.Structure):
    """Room for a `std::map`."""

    _fields_ = [("words", ctypes.c_size_t * 6)]


def entries(found: Map, size: int) -> Iterator[list[int]]:
    """Yields entries of `size` words. In libstdc++ and libc++, a node has four words and then its
    entry. The map's third word tells them apart: the root's address, or the number of entries."""
    words = found.words
    is_libstdcxx = words[2] > 4096
    nodes, children = ([words[2]], slice(2, 4)) if is_libstdcxx else ([words[1]], slice(2))
    while nodes and words[2]:
        if address := nodes.pop():
            node = list((ctypes.c_size_t * (4 + size)).from_address(address))
            nodes += node[children]
            yield node[4:]
