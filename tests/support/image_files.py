"""Image files as people send them, and the parts that carry them in each dialect."""

import base64
import io

import PIL.Image

RED, BLUE = (200, 30, 30), (30, 30, 200)


def two_colours(width=100, height=60):
    """Returns a picture that is red on its left, and blue on its right."""
    picture = PIL.Image.new("RGB", (width, height), BLUE)
    picture.paste(RED, (0, 0, width // 2, height))
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(width=100, height=60):
    return saved(two_colours(width, height))


def sideways_photo(width=100, height=60):
    """Returns a JPEG as a phone held upright saves it: on its side, with an orientation tag."""
    tags = PIL.Image.Exif()
    tags[0x112] = 6
    return saved(two_colours(width, height).rotate(90, expand=True), "JPEG", exif=tags)


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def openai_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def responses_part(data):
    return {"type": "input_image", "image_url": data_url(data)}


def anthropic_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}


def text_part(text):
    return {"type": "text", "text": text}
