"""Compares long lists of tokens quickly."""

_BLOCK = 256


def agree_at(ours: list[int], theirs: list[int], position: int) -> bool:
    """Whether both have the same token there: a quick filter ahead of `common_length`."""
    return position < len(ours) and position < len(theirs) and ours[position] == theirs[position]


def common_length(ours: list[int], theirs: list[int]) -> int:
    """The length of the common prefix. It compares slices, which is quicker than single tokens."""
    most, length, block = min(len(ours), len(theirs)), 0, _BLOCK
    while block and length < most:
        end = min(length + block, most)
        if ours[length:end] == theirs[length:end]:
            length = end
        else:
            block //= 2
    return length
