"""Decodes a caller's image into what a worker takes. This runs only in a child process."""

import base64
import binascii
import hashlib
import io
import math
import re
import time
import warnings
from urllib.parse import unquote_to_bytes

import PIL.Image
from msgspec.structs import replace
from PIL.ExifTags import Base
from PIL.Image import Image as Bitmap
from PIL.Image import Resampling, Transpose

from common.errors import RequestError
from common.protocol.images import Image
from gateway.config import ImageLimits

_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP"]
_TAKEN = "JPEG, PNG, WebP, GIF, AVIF or BMP"
# Files that people send as images, by their first bytes.
_NOT_TAKEN = {
    "a HEIC file": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "an SVG file": rb".*<svg",
    "a TIFF file": rb"II\*\0|MM\0\*",
    "a PDF file": rb"%PDF",
    "a damaged or truncated image": rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftypavi",
}
_UPRIGHT = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_SIDE = 2**14
_LARGEST_FILE = 4 * 2**20  # that is passed on as it is, or without loss
# A worker's other replies wait while it decodes a file, so a slower one is not passed on as it is.
_SLOWEST_FILE_SECONDS = 0.5
_LARGEST_LOSSLESS_PHOTO = 2**20  # pixels
_JPEG_REDUCTION = 4  # a baseline JPEG is decoded at half its width and height, or less


def decode_image(source: str, limits: ImageLimits) -> Image:
    """Returns the image in a data URL or in base64: upright, opaque and within the limits. An
    error's message is a predicate, such as "is empty"."""
    data = _file_in(source)
    if len(data) > limits.file_bytes:
        size, limit = len(data) / 2**20, limits.file_bytes >> 20
        raise _bad(f"has {size:.1f} MiB, and {limit} are allowed (--max-image-size)")
    # Pillow refuses twice this, which covers what some formats allocate as they are opened.
    PIL.Image.MAX_IMAGE_PIXELS = limits.pixels * _JPEG_REDUCTION // 2
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _converted(data, limits)
    except RequestError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_large("too many", limits) from None
    except PIL.UnidentifiedImageError:
        kinds = (kind for kind, start in _NOT_TAKEN.items() if re.match(start, data[:999], re.S))
        raise _bad(f"is {next(kinds, 'not an image')}; send {_TAKEN}") from None
    except Exception as error:  # a damaged file can cause any kind
        raise _bad(f"is damaged or truncated: {str(error)[:100]}") from None
    digest = hashlib.sha256(b"%d %d " % (image.width, image.height))
    digest.update(image.pixels())
    return replace(image, hash=digest.hexdigest())


def _file_in(source: str) -> bytes:
    text, is_base64 = source.strip().encode(), True
    if text[:5].lower() == b"data:":
        header, _, text = text.partition(b",")  # the media type is often wrong, and is not needed
        is_base64 = b"base64" in header.lower()
    data = unquote_to_bytes(text)
    if is_base64:
        digits = data.translate(_URL_SAFE, b" \t\r\n=")
        try:
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        except binascii.Error:
            raise _bad("is not valid base64") from None
    if not data:
        raise _bad("is empty")
    return data


def _converted(data: bytes, limits: ImageLimits) -> Image:
    deadline = time.process_time() + _SLOWEST_FILE_SECONDS
    opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    (width, height), size = opened.size, _scaled(*opened.size, limits.kept_pixels)
    is_jpeg = opened.format in ("JPEG", "MPO")
    opened.draft(None, size)
    # A progressive JPEG is held at its full size, whatever size it is decoded at.
    held = width * height if opened.info.get("progressive") else opened.width * opened.height
    if held > limits.pixels:
        raise _too_large(f"{width} x {height}", limits)
    opened.load()
    turn = _UPRIGHT.get(_orientation(opened))
    is_plain = opened.mode in ("RGB", "L") and not opened.has_transparency_data and turn is None
    is_small = size == (width, height) and len(data) <= _LARGEST_FILE
    is_quick = opened.format in ("JPEG", "PNG") and time.process_time() < deadline
    if not (is_plain and is_small and is_quick):
        bitmap = _opaque(opened).resize(size, Resampling.LANCZOS, reducing_gap=3)
        bitmap = bitmap if turn is None else bitmap.transpose(turn)
        size, data = bitmap.size, _encoded(bitmap, is_photo=is_jpeg)
    return Image(at=0, hash="", width=size[0], height=size[1], data=data)


def _bad(problem: str) -> RequestError:
    return RequestError(problem, code="invalid_image")


def _too_large(count: str, limits: ImageLimits) -> RequestError:
    return _bad(f"has {count} pixels, and {limits.pixels} are allowed (--max-image-pixels)")


def _scaled(width: int, height: int, pixels: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(pixels / (width * height)), _LONGEST_SIDE / max(width, height))
    return max(int(width * scale), 1), max(int(height * scale), 1)


def _orientation(bitmap: Bitmap) -> int:
    try:
        return int(bitmap.getexif().get(Base.Orientation, 1))
    except Exception:  # browsers show a photo whose metadata is damaged
        return 1


def _opaque(bitmap: Bitmap) -> Bitmap:
    """Converts to 8-bit RGB, on white, as a page would show it."""
    if bitmap.mode == "I;16":  # Pillow's own conversion clips, and does not scale
        return bitmap.point(lambda value: value / 257).convert("L").convert("RGB")
    if not bitmap.has_transparency_data:
        return bitmap if bitmap.mode == "RGB" else bitmap.convert("RGB")
    bitmap = bitmap if bitmap.mode == "RGBA" else bitmap.convert("RGBA")  # which would copy it
    page = PIL.Image.new("RGB", bitmap.size, "white")
    page.paste(bitmap, mask=bitmap)
    return page


def _encoded(bitmap: Bitmap, *, is_photo: bool) -> bytes:
    """Returns a PNG if that is small enough, and else a JPEG of high quality."""
    bitmap.info = {}  # no metadata
    if not is_photo or bitmap.width * bitmap.height <= _LARGEST_LOSSLESS_PHOTO:
        bitmap.save(file := io.BytesIO(), "PNG", compress_level=1)
        if file.tell() <= _LARGEST_FILE:
            return file.getvalue()
    bitmap.save(file := io.BytesIO(), "JPEG", quality=92, subsampling="4:4:4")
    return file.getvalue()
