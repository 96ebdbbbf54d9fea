"""SmolVLM-256M, whose projector only llama.cpp's converter can write, behind `paceline up`.

`ANSWERS` are llama-server's prompt sizes and replies, from the same two files, for `question`.
"""

import base64
import io

import PIL.Image
import PIL.ImageDraw
import pytest

from tests.support.processes import Server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ANSWERS = {
    "sign": (345, " OPENAT9"),
    "circles": (
        345,
        " The image contains three red circles. Each circle is a perfect circle with no "
        "gaps or indentations. The circles are positioned in a triangular arrangement, "
        "with each circle",
    ),
    "house": (
        610,
        " The image features a simple geometric shape consisting of a house. The house is"
        " a simple, flat shape with a red roof and a brown body. The roof is",
    ),
}
# In logprob. Two kernels round a Q8_0 model's activations differently, which moves one by 0.2.
NEAR_TIE = 0.4


def draw(name):
    """Returns a PNG. The first two have one size. Wide ones have few tiles, and so are quick."""
    picture = PIL.Image.new("RGB", (800, 400) if name == "house" else (800, 200), "white")
    pen = PIL.ImageDraw.Draw(picture)
    if name == "sign":
        pen.text((400, 100), "OPEN AT 9", "black", font_size=110, anchor="mm")
    elif name == "circles":
        for x in (150, 400, 650):
            pen.circle((x, 100), 80, "red")
    else:
        pen.rectangle((0, 0, 800, 300), "skyblue")
        pen.rectangle((0, 300, 800, 400), "green")
        pen.rectangle((280, 170, 520, 330), "orange")
        pen.polygon([(250, 170), (400, 60), (550, 170)], "brown")
        pen.rectangle((375, 240, 425, 330), "black")
        pen.circle((690, 80), 45, "yellow")
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def question(name, text="Describe this image."):
    url = f"data:image/png;base64,{base64.b64encode(draw(name)).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 32}


@pytest.fixture(scope="module")
def server():
    server = Server("up", "-hf", MODEL, "-c", "2048", "-t", "1")
    yield server
    server.close()


def ask(server, body):
    return server.http.post("/v1/chat/completions", json=body, timeout=600).json()


@pytest.mark.parametrize("name", ANSWERS)
def test_greedy_answers_are_llama_servers_up_to_a_near_tie(name, server):
    size, rest = ANSWERS[name]
    reply = ask(server, question(name) | {"logprobs": True, "top_logprobs": 2})
    assert reply["usage"]["prompt_tokens"] == size
    for each in reply["choices"][0]["logprobs"]["content"]:
        if not rest.startswith(each["token"]):
            runner_up = each["top_logprobs"][1]
            assert rest.startswith(runner_up["token"])
            assert each["logprob"] - runner_up["logprob"] < NEAR_TIE
            break
        rest = rest.removeprefix(each["token"])
    else:
        assert not rest


def test_a_second_question_takes_the_image_from_the_cache(server):
    ask(server, question("circles") | {"max_tokens": 1})
    reply = ask(server, question("circles", "How many circles are there?"))
    assert reply["choices"][0]["message"]["content"].strip() == "3"
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 5 * 64
