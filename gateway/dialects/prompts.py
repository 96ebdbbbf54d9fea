"""A completion's `prompt`, in each of its forms."""

from typing import Annotated

import msgspec

from gateway.attachments import MEDIA_MARKER
from gateway.dialects.fields import MAX_ITEMS, invalid
from gateway.dialects.parts import attachment
from gateway.request import MAX_CHOICES, MixedPrompt, Prompt, RawPrompt


class PromptObject(msgspec.Struct):
    prompt_string: str
    multimodal_data: Annotated[list[str], msgspec.Meta(max_length=MAX_ITEMS)] | None = None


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
    if not (sources := prompt.multimodal_data):
        return RawPrompt(prompt.prompt_string)
    if (markers := prompt.prompt_string.count(MEDIA_MARKER)) != len(sources):
        problem = f"has {len(sources)} images, and `prompt_string` has {markers} of {MEDIA_MARKER}"
        raise invalid("prompt.multimodal_data", problem)
    images = [
        attachment(source, f"prompt.multimodal_data[{index}]", is_newest=True)
        for index, source in enumerate(sources)
    ]
    first, *others = prompt.prompt_string.split(MEDIA_MARKER)
    text = "".join(image.marker + after for image, after in zip(images, others, strict=True))
    return RawPrompt(first + text, images)
