"""Cuts a prompt's text where its images go. As in llama-server, each section is tokenized apart."""

import re
from typing import NamedTuple

from gateway.attachments import Attachment

Places = dict[str, int]  # by an image's marker, how many tokens come before it


class SplitText(NamedTuple):
    texts: list[str]
    images: list[Attachment]  # one between each two texts


def cut_at_images(text: str, images: dict[str, Attachment]) -> SplitText:
    """Cuts at each key of `images`. An image that the text repeats is shown only once."""
    if not images:
        return SplitText([text], [])
    first, *rest = re.split(f"({'|'.join(map(re.escape, images))})", text)
    sections, unseen = SplitText([first], []), dict(images)
    for key, after in zip(rest[::2], rest[1::2], strict=True):
        if key in unseen:
            sections.images.append(unseen.pop(key))
            sections.texts.append(after)
        else:
            sections.texts[-1] += after
    if lost := [image for image in unseen.values() if image.is_newest]:
        raise lost[0].refusal("is left out by the model's chat template", "unsupported")
    return sections


def join_at_images(sections: list[list[int]], images: list[Attachment]) -> tuple[list[int], Places]:
    tokens, places = sections[0], {}
    for image, section in zip(images, sections[1:], strict=True):
        places[image.marker] = len(tokens)
        tokens += section
    if images and not sections[-1]:
        raise images[-1].refusal("ends the prompt, and some text must follow it", "invalid_request")
    return tokens, places
