"""Chooses where to keep a prompt's state, for models that cannot be rolled back to any length."""

# A regenerate resumes this far before a prompt's end, and so does a next turn whose template
# rewrites this reply's opening.
_END_MARGIN = 8
# A window is also kept this far before the end, for an edit of the last message, and at each
# multiple of the spacing, for an edit anywhere.
_LAST_MESSAGE_TOKENS, _SPACING = 512, 8192


def snapshot_lengths(prompt_length: int, common_length: int) -> list[int]:
    """Returns the lengths that later prompts are most likely to share: where this one parts from
    those in the cache, as after a system prompt, and just before its end."""
    return [common_length, prompt_length - _END_MARGIN]


def window_lengths(prompt_length: int, common_length: int) -> list[int]:
    """Returns more lengths than `snapshot_lengths`, since a window's snapshot takes no pass."""
    return [
        *snapshot_lengths(prompt_length, common_length),
        prompt_length - _LAST_MESSAGE_TOKENS,
        *range(_SPACING, prompt_length - _LAST_MESSAGE_TOKENS, _SPACING),
    ]
