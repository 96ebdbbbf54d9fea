"""Words the refusal of a long prompt as each API's own server does.

Agents shorten their chat and try again when they recognise this error, and most go by its text.
"""

import re

from common.errors import RequestError

CODE = "context_length_exceeded"

ANTHROPIC = "prompt is too long: {tokens} tokens > {longest} maximum."
OPENAI = "This model's maximum context length is {context} tokens."
RESPONSES = "Your input exceeds the context window of this model."
LLAMA = "The request exceeds the available context size."

# The error comes as text, from the gateway, a tokenizer's process or a worker of any release.
_COUNTS = re.compile(r"(\d+) tokens, but .*holds (\d+)")


def counts(error: RequestError) -> tuple[int, int] | None:
    """Returns the sizes of the prompt and of the context, if the error is an overflow."""
    match = _COUNTS.search(error.message) if error.code == CODE else None
    return (int(match[1]), int(match[2])) if match else None


def worded(error: RequestError, phrase: str) -> str:
    """Returns an error's message, which begins with the dialect's phrase if it is an overflow."""
    if not (sizes := counts(error)):
        return error.message
    tokens, context = sizes
    return f"{phrase.format(tokens=tokens, context=context, longest=context - 1)} {error.message}"
