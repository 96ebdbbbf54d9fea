"""Checks that a draft model's token ids mean what the target's do."""

from collections.abc import Iterable

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.kinds import pooling_of

# Models of one family pad their vocabularies differently, and rename their first special tokens.
# These two bounds are those of llama.cpp's own check.
_MAX_PADDING = 128
_FIRST_COMPARED_ID = 5


def check_pair(target: GgufHeader, draft: GgufHeader) -> None:
    if pooling_of(draft):
        raise SetupError("the draft model embeds or reranks, and generates no text")
    if difference := vocabulary_difference(target, draft):
        raise SetupError(f"the draft model does not share the target's vocabulary: {difference}")


def vocabulary_difference(target: GgufHeader, draft: GgufHeader) -> str | None:
    """Describes the first difference that matters. BOS and EOS may differ, as between a base and a
    chat model, since the target alone decides them."""
    kinds = [header.get("tokenizer.ggml.model") for header in (target, draft)]
    if kinds[0] != kinds[1]:
        return f"the target's tokenizer is of type {kinds[0]!r}, and the draft's {kinds[1]!r}"
    ours, theirs = (header.get("tokenizer.ggml.tokens", []) for header in (target, draft))
    if abs(len(ours) - len(theirs)) > _MAX_PADDING:
        return f"the target has {len(ours):,} tokens, and the draft {len(theirs):,}"
    for token in range(_FIRST_COMPARED_ID, min(len(ours), len(theirs))):
        if ours[token] != theirs[token]:
            return (
                f"token {token} is {ours[token]!r} in the target and {theirs[token]!r} in the draft"
            )
    return None


def within_vocabulary(tokens: Iterable[int], shared_ids: int) -> list[int]:
    """Replaces the ids that only the target has with 0. At worst, that makes a draft wrong."""
    return [token if token < shared_ids else 0 for token in tokens]
