"""The `tokenizers` library, as a reference for token ids."""

from tokenizers import Tokenizer


def reference_tokenizer(definition):
    """Takes the text of a tokenizer.json. The library's version 1 needs a further step, and the
    `convert` extra needs an earlier version."""
    tokenizer = Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
