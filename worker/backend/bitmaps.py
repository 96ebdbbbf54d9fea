"""Gives an image a shape that every projector takes.

libmtmd scales an image by its longer side. If the shorter one then rounds to nothing, it aborts
the process. So a very thin image is padded, and a very small one is enlarged.
"""

import PIL.Image

from common.protocol.images import Image
from worker.backend.vision import ImageError

_MAX_ASPECT_RATIO, _MIN_SIDE = 32, 16


def size_of(image: Image) -> tuple[int, int]:
    """Returns the width and height of `pixels_of`."""
    width, height = _padded_size(image)
    zoom = -(-_MIN_SIDE // min(width, height))
    return zoom * width, zoom * height


def pixels_of(image: Image) -> bytes:
    """Returns rows of RGB bytes."""
    size = image.width, image.height
    try:
        pixels = image.pixels()
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ImageError(f"it cannot be decoded: {error}") from None
    if len(pixels) != 3 * image.width * image.height:
        raise ImageError(f"it does not have the {image.width}x{image.height} pixels that it claims")
    if size_of(image) == size:
        return pixels
    canvas = PIL.Image.new("RGB", _padded_size(image), "white")
    canvas.paste(PIL.Image.frombytes("RGB", size, pixels))
    return canvas.resize(size_of(image), PIL.Image.Resampling.NEAREST).tobytes()


def _padded_size(image: Image) -> tuple[int, int]:
    if min(image.width, image.height) < 1:
        raise ImageError("it has no pixels")
    least = -(-max(image.width, image.height) // _MAX_ASPECT_RATIO)
    return max(image.width, least), max(image.height, least)
