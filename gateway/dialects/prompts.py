"""A completion's `prompt`, in each of its forms."""

import msgspec

from gateway.dialects.fields import invalid
from gateway.request import MAX_CHOICES, MixedPrompt, Prompt, RawPrompt


class PromptObject(msgspec.Struct):
    prompt_string: str
    multimodal_data: list[str] | None = None


_OnePrompt = str | PromptObject | list[str | int]
Prompts = str | PromptObject | list[int | _OnePrompt]


def prompts_of(prompt: Prompts) -> list[Prompt]:
    """Splits `prompt`. As in llama-server, a list with a token id in it is a single prompt."""
    if not isinstance(prompt, list):
        return [_prompt(prompt)]
    if int in set(map(type, prompt)):
        parts = [part for part in prompt if isinstance(part, str | int)]
        if len(parts) < len(prompt):
            raise invalid("prompt", "cannot hold both token ids and lists or objects")
        return [MixedPrompt(parts)]
    if not 0 < len(prompt) <= MAX_CHOICES:
        raise invalid("prompt", f"takes 1 to {MAX_CHOICES} prompts")
    return [_prompt(each) for each in prompt if not isinstance(each, int)]


def _prompt(prompt: _OnePrompt) -> Prompt:
    if not isinstance(prompt, PromptObject):
        return RawPrompt(prompt) if isinstance(prompt, str) else MixedPrompt(prompt)
    if prompt.multimodal_data:
        raise invalid("prompt.multimodal_data", "is not supported", "unsupported")
    return RawPrompt(prompt.prompt_string)
