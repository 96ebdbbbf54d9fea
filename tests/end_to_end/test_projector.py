"""Real workers with a tiny random model, and the projector that they find beside it."""

import signal

from common.host.naming import is_name_of
from tests.support.image_files import openai_part, text_part
from tests.support.processes import SMALL_BATCHES, Process
from tests.support.requests import CHAT, Stream, user
from tests.support.vision import noise_png, write_vision_model

# With these, logits do not depend on the shape of a batch beyond rounding.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "--speculate", "off")


def about(seed, max_tokens):
    messages = user([text_part("a b"), openai_part(noise_png(seed)), text_part("c d")])
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 1.5, "seed": 1}


def test_a_reply_about_an_image_survives_its_worker(broker, gateway, cleanup, tmp_path):
    model = write_vision_model(tmp_path, "m-rope").model
    options = "--redis-url", broker.url, "-m", model, "-c", "2048", "--lease", "2"
    workers = [Process("worker", *options, *EXACT, *SMALL_BATCHES) for _ in range(2)]
    for each in workers:
        cleanup.callback(each.close)
    for each in workers:
        each.wait_for_line("serves m-rope")
    gateway.wait_for_workers(2)

    stream = Stream(gateway, about(1, 1900))
    while not stream.text:
        assert stream.read_chunk()
    name = gateway.get(f"/v1/requests/{stream.id}")["worker"]
    (owner,) = [each for each in workers if is_name_of(name, each.process.pid)]
    owner.process.send_signal(signal.SIGKILL)
    text = stream.finish().text
    assert gateway.get(f"/v1/requests/{stream.id}")["failovers"] == 1

    assert Stream(gateway, about(1, 1900)).finish().text == text
    other = gateway.http.post(CHAT, json=about(2, 100)).json()
    assert not text.startswith(other["choices"][0]["message"]["content"])
    assert other["usage"]["prompt_tokens"] > 64
