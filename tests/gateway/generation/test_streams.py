"""Each dialect's stream, byte for byte. The files in `streams/` were written by release 0.2.0."""

import asyncio
import re
from pathlib import Path

import pytest

from common.broker.gateway_side import Delivery
from common.protocol.messages import Failed, Finished, Tokens
from gateway.dialects.anthropic import replies as anthropic
from gateway.dialects.llama import replies as llama
from gateway.dialects.openai import replies as openai
from gateway.dialects.responses import replies as responses
from gateway.generation.relay import Reader
from gateway.generation.reply import Reply, View
from gateway.generation.streams import parse_event_id, plain_frames, resumed_frames

FORMATTERS = openai.FORMATTERS | responses.FORMATTERS | anthropic.FORMATTERS | llama.FORMATTERS
HELLO = [Tokens([1], "Hé"), Tokens([2, 3], "llo\n"), Finished("stop")]
SHORT = [Tokens([4], "No"), Finished("length")]
BROKEN = [Tokens([4], "No"), Failed("worker_error", "It broke.")]
# By the name of the file: the formatter, and the events of each choice.
CASES = {
    "chat": ("chat", [HELLO, SHORT]),
    "chat_failure": ("chat", [HELLO, BROKEN]),
    "completion": ("bare_completion", [HELLO, SHORT]),
    "llama": ("llama", [HELLO, SHORT]),
    "anthropic": ("anthropic", [HELLO]),
    "response": ("response", [HELLO]),
    "response_failure": ("response", [BROKEN]),
}


def reply_of(form, choices):
    reader = Reader("reader")
    reader.add(map(str, range(len(choices))))
    for buffer, events in zip(reader, choices, strict=True):
        for number, event in enumerate(events, 1):
            buffer.offer(Delivery(buffer.request_id, number, event))
    view = View(form=form, n=len(choices), include_usage=True, has_event_ids=True)
    return Reply("r", "m", view, [5] * len(choices), reader)


async def first_and_resumed(form, choices):
    first = plain_frames(reply_of(form, choices), FORMATTERS[form])
    after = parse_event_id(".".join("1" * len(choices)))
    resumed = resumed_frames(reply_of(form, choices), FORMATTERS[form], after)
    return b"".join([frame for frames in (first, resumed) async for frame in frames])


@pytest.mark.parametrize("name", CASES)
def test_a_stream_and_its_resume_have_the_released_bytes(name):
    expected = (Path(__file__).with_name("streams") / f"{name}.txt").read_bytes()
    stream = asyncio.run(first_and_resumed(*CASES[name]))
    # A failed response now has one more event, after all the released ones.
    released, endings = re.subn(rb"(id: .*\n)?event: response.failed\n.*\n\n", b"", stream)
    assert (released, endings) == (expected, 2 if name == "response_failure" else 0)
