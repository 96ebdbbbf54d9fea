"""Image files in all their forms, and an image's place in a prompt."""

import dataclasses
import io
import struct
import textwrap
import zlib
from urllib.parse import quote

import numpy as np
import PIL.Image
import pytest
from msgspec.structs import replace
from PIL.ImageOps import exif_transpose

from common.errors import RequestError
from gateway.attachments import MEDIA_MARKER
from gateway.config import ImageLimits
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.images import decode_image
from tests.gateway.prompt.test_chats import ROUND, prompt_of
from tests.gateway.prompt.test_prompts import card_of
from tests.gateway.prompt.test_templates import FOR_CHAT, SOURCES
from tests.support.image_files import (
    BLUE,
    RED,
    data_url,
    encoded,
    openai_part,
    png,
    saved,
    sideways_photo,
    text_part,
    two_colours,
)
from tests.support.requests import user
from tests.support.tools import TOOLS

LIMITS = ImageLimits(count=4, file_bytes=2**20, pixels=10**6, kept_pixels=10**5)
PICTURE, WHITE = two_colours(), (255, 255, 255)
NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))


def seen(source, limits=LIMITS):
    """Returns the size that a worker gets, and the colours near the top left and bottom right."""
    image = decode_image(source if isinstance(source, str) else data_url(source), limits)
    rows = np.frombuffer(image.pixels(), np.uint8).reshape(image.height, image.width, 3)
    return (image.width, image.height), rows[5, 5].tolist(), rows[-5, -5].tolist()


def like(size, left, right):
    return size, pytest.approx(left, abs=8), pytest.approx(right, abs=8)


def huge_png(side):
    """Returns a few bytes that claim to be a PNG of this width and height."""
    header = b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0)
    return png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]


FILES = {
    "baseline": saved(PICTURE, "JPEG"),
    "progressive": saved(PICTURE, "JPEG", progressive=True),
    "sideways": sideways_photo(),
    "bad metadata": saved(PICTURE, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff"),
    "cmyk": saved(PICTURE.convert("CMYK"), "JPEG"),
    "mpo": saved(PICTURE, "MPO", save_all=True, append_images=[NOISE]),
    "large metadata": saved(PICTURE, icc_profile=bytes(2**21)),
    "palette": saved(PICTURE.quantize()),
    "webp": saved(PICTURE, "WEBP"),
    "avif": saved(PICTURE, "AVIF", max_threads=1),
    "bmp": saved(PICTURE, "BMP"),
    "animation": saved(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(180)]),
    "bare base64": encoded(png()),
    "wrapped": "data:image/jpeg;base64," + "\r\n ".join(textwrap.wrap(encoded(png()))) + "\n",
    "url-safe": encoded(png(100, 60) + b"\xff" * 7).translate({43: "-", 47: "_"}).rstrip("="),
    "escaped": f"DATA:;charset=utf-8;base64,{quote(encoded(png()), safe='')}",
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_gives_the_picture_that_a_person_sees(name):
    assert seen(FILES[name]) == like((100, 60), RED, BLUE)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    (tags := PIL.Image.Exif())[0x112] = orientation
    file = saved(NOISE.crop((0, 0, 30, 20)), "WEBP", lossless=True, exif=tags)
    upright = exif_transpose(PIL.Image.open(io.BytesIO(file)))
    assert decode_image(encoded(file), LIMITS).pixels() == upright.tobytes()


def test_what_is_transparent_becomes_white():
    clear = PICTURE.convert("RGBA")
    clear.paste((0, 0, 0, 0), (50, 0, 100, 60))
    palette = PICTURE.quantize()
    files = [saved(clear), saved(clear, "WEBP"), saved(PICTURE, transparency=BLUE)]
    for file in [*files, saved(palette, transparency=palette.getpixel((99, 0)))]:
        assert seen(file) == like((100, 60), RED, WHITE)


def test_a_file_that_is_slow_to_decode_does_not_reach_a_worker(monkeypatch):
    file = saved(PICTURE, icc_profile=b"profile")
    quick = decode_image(encoded(file), LIMITS)
    monkeypatch.setattr("gateway.prompt.images._SLOWEST_FILE_SECONDS", 0)
    slow = decode_image(encoded(file), LIMITS)
    assert (quick.data, b"iCCP" in slow.data, slow.hash) == (file, False, quick.hash)


def test_sixteen_bits_are_scaled_and_not_clipped():
    levels = np.full((20, 20), 257 * 200, np.uint16)
    levels[:10] = 257 * 40
    assert seen(saved(PIL.Image.fromarray(levels))) == like((20, 20), [40] * 3, [200] * 3)


def test_the_hash_is_of_the_pixels_whatever_file_they_came_in():
    def hash_of(picture, *arguments, **options):
        return decode_image(encoded(saved(picture, *arguments, **options)), LIMITS).hash

    assert hash_of(NOISE) == hash_of(NOISE, "BMP") == hash_of(NOISE, "WEBP", lossless=True)
    assert hash_of(NOISE) != hash_of(NOISE.rotate(90))
    assert hash_of(PIL.Image.new("RGB", (2, 8))) != hash_of(PIL.Image.new("RGB", (8, 2)))


def test_a_large_photo_is_scaled_down_even_past_the_limit_on_pixels():
    assert seen(sideways_photo(2000, 1000)) == like((447, 223), RED, BLUE)
    assert seen(png(1000, 1000)) == like((316, 316), RED, BLUE)
    thread = decode_image(encoded(png(50_000, 1)), LIMITS)
    assert (thread.width, thread.height) == (2**14, 1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99), "HEIC"),
        ("data:image/svg+xml,%3Csvg%20xmlns=''/%3E", "SVG"),
        (b"<?xml version='1.0'?>\n<svg/>", "SVG"),
        (saved(PICTURE, "TIFF"), "TIFF"),
        (b"Dear all", "not an image"),
        (b"", "empty"),
        ("photos/cat.png", "base64"),
        (png()[:20], "truncated"),
        *((saved(NOISE, kind)[:9000], "truncated") for kind in ("PNG", "JPEG", "WEBP", "GIF")),
        (huge_png(1001), "1001 x 1001 pixels"),
        (huge_png(100_000), "too many pixels"),
        (saved(two_colours(2000, 1000), "JPEG", progressive=True), "--max-image-pixels"),
        (png() + bytes(2**20), "--max-image-size"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "file",
)
def test_a_bad_file_is_refused_with_its_cause(source, cause):
    with pytest.raises(RequestError, match=cause):
        seen(source)


def test_a_photo_that_has_been_scaled_passes_unchanged_the_next_time():
    limits = dataclasses.replace(LIMITS, kept_pixels=10**4)
    once = decode_image(encoded(saved(NOISE, "JPEG")), limits)
    assert decode_image(encoded(once.data), limits) == once


IMAGE = openai_part(png())
ONLY_PARTS = (
    "{% for m in messages %}[{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}]{% endfor %}"
)


@pytest.fixture(scope="module")
def encoder(small_model):
    return PromptEncoder(card_of(small_model))


def with_template(encoder, source):
    """Returns the same encoder with another template, which saves loading a vocabulary."""
    encoder.card = replace(encoder.card, chat_template=source)
    encoder.__dict__.pop("renderers", None)
    return encoder


def shown(encoder, prompt):
    """Returns the prompt as a worker gets it, with a pair of braces for each image."""
    tokens, _, places = encoder.encode_chat(prompt)
    pieces = [encoder.vocabulary.piece(token, shows_control=True) for token in tokens]
    for at in reversed(places.values()):
        pieces.insert(at, b"{}")
    return b"".join(pieces).decode()


@pytest.mark.parametrize(
    "source", ["{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}", ONLY_PARTS]
)
def test_an_image_keeps_its_place_whether_a_template_wants_text_or_parts(encoder, source):
    prompt = prompt_of(user(["One", "Two", IMAGE, IMAGE, "Three"]))
    assert shown(with_template(encoder, source), prompt) == "[user:One\nTwo{}{}Three]"
    assert encoder.render(prompt) == f"[user:One\nTwo{MEDIA_MARKER * 2}Three]"
    assert shown(encoder, prompt_of(user("Plain"))) == "[user:Plain]"


def test_no_text_poses_as_an_image(encoder):
    earlier = prompt_of(user([IMAGE])).images[0].marker
    typed = f"{MEDIA_MARKER} {earlier} \U000f0000\U000f0001\U000f0002"
    prompt = prompt_of(user([text_part(typed), IMAGE]))
    assert shown(with_template(encoder, ONLY_PARTS), prompt) == f"[user:{typed}{{}}]"


def test_a_new_image_that_the_template_drops_is_refused(encoder):
    with pytest.raises(RequestError, match="left out by the model's chat template"):
        shown(with_template(encoder, "Hello"), prompt_of(user([IMAGE])))


def test_every_template_shows_a_question_and_a_result_with_images_once(encoder):
    result = ROUND[2] | {"content": ["Left", IMAGE, "Right"]}
    for name in FOR_CHAT:
        chat = [*user(["Before", IMAGE, "After"]), ROUND[1], result, ROUND[3]]
        text = shown(with_template(encoder, SOURCES[name]), prompt_of(chat, tools=TOOLS))
        assert (text.count("Before{}After"), text.count("Left{}Right")) == (1, 1), name
