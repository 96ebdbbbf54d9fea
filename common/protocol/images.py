"""An image in a job: its place in the prompt, its identity, and its pixels."""

import io
from collections.abc import Sequence

import msgspec
import PIL.Image
from PIL import PngImagePlugin

# In prefix hashes an image counts as this many tokens, which take about as long to prefill.
IMAGE_WEIGHT = 1024

# Pillow takes a PNG with over 1 MiB of compressed metadata for damaged, and editors write those.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class Image(msgspec.Struct, frozen=True, kw_only=True):
    """An image that a gateway has decoded, turned upright and scaled to its limits."""

    at: int  # how many of the prompt's text tokens come before it
    hash: str  # SHA-256 of its size and pixels, in hex
    width: int
    height: int
    data: bytes = b""  # a PNG or JPEG without transparency

    @property
    def stand_in(self) -> int:
        """A negative token id that stands for the whole image in prefix hashes."""
        return -1 - (int(self.hash[:8], 16) >> 1)

    def pixels(self) -> bytes:
        """Decodes it to rows of RGB bytes. A photo takes tens of milliseconds, without the GIL."""
        with PIL.Image.open(io.BytesIO(self.data), formats=["PNG", "JPEG"]) as image:
            return image.convert("RGB").tobytes()


def with_stand_ins(tokens: Sequence[int], images: Sequence[Image]) -> list[int]:
    """Returns a prompt's text tokens with `IMAGE_WEIGHT` ids in the place of each image."""
    joined = list(tokens)
    for image in reversed(images):
        joined[image.at : image.at] = [image.stand_in] * IMAGE_WEIGHT
    return joined
