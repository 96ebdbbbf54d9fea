"""The requests of a chaos run, each with the text that it must get."""

import codecs
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.request import Format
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
# It forces some text, and leaves the model choices.
_GBNF = 'root ::= ((" one" | " two" | " red") " and then" (" fox" | ","))+'


@dataclass(frozen=True)
class Case:
    body: dict
    texts: list[str]  # by choice
    action: str  # "read" the whole reply, "stop" it, "leave" in mid-reply, or "hang up" at once
    chunks_before_cancel: int

    @property
    def id(self):
        return self.body["request_id"]


def make_case(number, chatter, rng):
    prompt, length = f"Story {rng.getrandbits(32)}", rng.randint(10, 80)
    tokens = chatter.tokenize(prompt, parse_control=False)
    stops = rng.sample(STOPS, rng.randint(0, 2))
    (choices,), has_grammar = rng.choices([1, 2, 4], [80, 15, 5]), rng.random() < 0.15
    sampling = {"temperature": 0} if rng.random() < 0.6 else _SAMPLED | {"seed": 8 * number}
    if sampling["temperature"] or has_grammar:
        request = job(prompt=tokens, max_tokens=length, stop=stops, **sampling)
        texts = [_engine_text(chatter, request, index, has_grammar) for index in range(choices)]
    else:
        texts = [_greedy_text(chatter, tokens, length, stops)] * choices
    (action,) = rng.choices(["read", "stop", "leave", "hang up"], [82, 7, 3, 8])
    body = {"prompt": prompt, "max_tokens": length, "stop": stops, "n": choices} | sampling
    body |= {"request_id": f"chaos-{number}", "stream": True, "grace_seconds": GRACE_SECONDS}
    if action == "hang up":
        body |= {"n": 16, "grace_seconds": 0}
    if has_grammar:
        body["grammar"] = _GBNF
    return Case(body, texts, action, rng.randint(1, 10))


def _engine_text(chatter, request, index, has_grammar):
    """Returns one choice's reply from an engine with no speculation and no faults."""
    sampling = replace(request.sampling, seed=request.sampling.seed + index)
    request = replace(request, sampling=sampling)
    if has_grammar:
        grammar, _ = constrain(Syntax(), None, None, Format("grammar", gbnf=_GBNF))
        request = replace(request, grammar=grammar, shows_tags=True)
    engine = build_engine(chatter.model(chatter.logits), vocabulary=chatter.vocabulary)
    return Driver(engine).run(request).text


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
