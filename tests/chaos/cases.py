"""The requests of a chaos run, each with the text that it must get."""

import codecs
from dataclasses import dataclass

from tests.chaos.model import STOPS
from tests.support.scripted import Driver, build_engine, job

GRACE_SECONDS = 20
_SAMPLED = {
    "temperature": 0.9,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.02,
    "frequency_penalty": 0.1,
    "repeat_penalty": 1.1,
}


@dataclass(frozen=True)
class Case:
    body: dict
    text: str
    action: str  # "read" the whole reply, "stop" it, or "leave" by disconnecting
    chunks_before_cancel: int

    @property
    def id(self):
        return self.body["request_id"]


def make_case(number, chatter, rng):
    prompt, length = f"Story {rng.getrandbits(32)}", rng.randint(10, 80)
    tokens = chatter.tokenize(prompt, parse_control=False)
    stops = rng.sample(STOPS, rng.randint(0, 2))
    if rng.random() < 0.7:
        sampling, text = {"temperature": 0}, _greedy_text(chatter, tokens, length, stops)
    else:  # the reference is an engine's reply with no speculation and no faults
        sampling = _SAMPLED | {"seed": number}
        driver = Driver(build_engine(chatter.target(), vocabulary=chatter.vocabulary))
        text = driver.run(job(prompt=tokens, max_tokens=length, stop=stops, **sampling)).text
    body = {"prompt": prompt, "max_tokens": length, "stop": stops, "stream": True} | sampling
    body |= {"request_id": f"chaos-{number}", "grace_seconds": GRACE_SECONDS}
    (action,) = rng.choices(["read", "stop", "leave"], [90, 7, 3])
    return Case(body, text, action, rng.randint(1, 10))


def _greedy_text(chatter, prompt, length, stops):
    """Returns the greedy reply, computed with none of the worker's code."""
    context = list(prompt)
    for _ in range(length):
        context.append(int(chatter.logits(context).argmax()))
    data = b"".join(map(chatter.vocabulary.piece, context[len(prompt) :]))
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text.endswith(stop, 0, end)]:
            return text[: end - max(map(len, found))]
    return text
