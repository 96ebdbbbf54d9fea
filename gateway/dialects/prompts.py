"""A completion's `prompt`, in each of its forms."""

from gateway.dialects.fields import invalid
from gateway.request import MAX_CHOICES, MixedPrompt, Prompt, RawPrompt

Prompts = str | list[str | int | list[str | int]]


def prompts_of(prompt: Prompts) -> list[Prompt]:
    """Splits `prompt`. As in llama-server, a list with a token id in it is a single prompt."""
    if isinstance(prompt, str):
        return [RawPrompt(prompt)]
    if int in set(map(type, prompt)):
        parts = [part for part in prompt if not isinstance(part, list)]
        if len(parts) < len(prompt):
            raise invalid("prompt", "cannot hold both token ids and lists")
        return [MixedPrompt(parts)]
    if not 0 < len(prompt) <= MAX_CHOICES:
        raise invalid("prompt", f"takes 1 to {MAX_CHOICES} prompts")
    return [
        MixedPrompt(each) if isinstance(each, list) else RawPrompt(str(each)) for each in prompt
    ]
