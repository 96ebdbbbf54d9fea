"""Grammars, logprobs and the other limits on a reply's text, in the engine."""

import itertools
import json
from concurrent.futures import Future

import jsonschema
import numpy as np
import pytest
from msgspec.structs import replace

from common.protocol.messages import Failed, Logprob
from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.request import Format
from tests.support.scripted import BYTES, SIZE, Rig, always_wrong, babble, flat_cost, job, says
from tests.support.simulated_drafter import RemoteRig

WORD = {"type": "string", "maxLength": 6}
PERSON = {"properties": {"first_name": WORD, "favourite_word": WORD}, "type": "object"}
PERSON["required"] = list(PERSON["properties"])
SCHEMA = {"type": "array", "items": PERSON, "minItems": 3, "maxItems": 3}


def constrained(schema=SCHEMA, **options):
    grammar = constrain(Syntax(), "hermes", None, Format("p", schema))[0]
    return replace(job(**{"max_tokens": 400} | options), grammar=grammar, shows_tags=True)


def with_remote():
    rig = RemoteRig(cost=flat_cost)
    rig.add(babble)
    return rig


RIGS = {
    "lookup": lambda: Rig(speculate="auto"),
    "perfect": lambda: Rig(draft=babble),
    "perfect, planned": lambda: Rig(draft=babble, speculate="auto", cost=flat_cost),
    "wrong": lambda: Rig(draft=always_wrong),
    "remote": with_remote,
}


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0, "seed": 2}, {"temperature": 1.0, "top_k": 5}]
)
def test_a_grammar_gives_the_same_valid_text_with_any_drafter(rig, sampling):
    request = constrained(**sampling, prediction=b'[{"first_name": 5}]')
    plain, drafted = Rig().run(request), RIGS[rig]().run(request)
    jsonschema.validate(json.loads(plain.text), SCHEMA)
    assert (drafted.ids, drafted.ending.reason) == (plain.ids, "stop")
    assert drafted.steps < plain.steps / 2


def test_forced_text_is_always_accepted_and_what_the_grammar_forbids_is_never_verified():
    rig = Rig(speculate=16)
    result = rig.run(constrained({"const": {"a": "x" * 30}}, prediction=b"{'a': 'xx'}"))
    timings = result.ending.timings
    assert timings.proposed == timings.accepted > 30
    assert len(rig.target.passes) == result.steps <= 4  # nor is a pass spent on an end token


def test_another_worker_goes_on_from_any_token():
    request = constrained(temperature=1.0, seed=1)
    whole = Rig().run(request)
    for count in (1, 5, 18, 19, len(whole.ids) - 1, len(whole.ids)):
        rest = Rig(speculate="auto").run(replace(request, written=whole.ids[:count]))
        assert (rest.ids, rest.ending.reason) == (whole.ids[count:], "stop")


class SlowGrammars:
    def compile(self, grammar, written, tags):
        self.future, self.constraint = Future(), BYTES.grammars.compile(grammar, written).result()
        return self.future


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_other_streams_go_on_while_a_grammar_compiles(is_cancelled):
    grammars = SlowGrammars()
    rig = Rig(vocabulary=type(BYTES)(BYTES.piece, BYTES.end_tokens, grammars=grammars))
    rig.admit(constrained(), job("other", max_tokens=10))
    rig.step(12)
    assert (len(rig.results["other"].ids), rig.results["a"].ids) == (10, [])
    assert rig.engine.report()[0].state == "prompt"
    if is_cancelled:
        rig.cancel("a")
        assert (rig.engine.is_idle, grammars.future.cancelled()) == (True, True)
    else:
        grammars.future.set_result(grammars.constraint)
        rig.run()
        assert len(json.loads(rig.results["a"].text)) == 3


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize(
    "request_", [replace(constrained(), grammar="start: <[9999]>"), constrained(banned=[ord(":")])]
)
def test_a_grammar_that_cannot_be_followed_fails_its_request_alone(rig, request_):
    rig = RIGS[rig]()
    ending = rig.run(request_, job("other")).ending
    assert (type(ending), ending.code) == (Failed, "invalid_grammar")
    assert rig.results["other"].ids == Rig().run(job()).ids


WIDE = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(3000)}}


@pytest.mark.parametrize("drafts", [None, b'{"a": {"p1": null}}'])
def test_a_limit_of_the_matcher_fails_a_reply_that_meets_it_and_no_other(drafts, monkeypatch):
    monkeypatch.setattr("gateway.output.schema._MAX_OPTIONAL", 10_000)  # or a gateway refuses it
    schema = {"type": "object", "properties": {"a": {"anyOf": [{"type": "null"}, WIDE]}}}
    request = constrained(schema | {"required": ["a"]})
    good = Rig(says(b'{"a": null}'), drafts and says(drafts)).run(request)
    assert (good.text, good.ending.reason) == ('{"a": null}', "stop")
    bad = Rig(says(b'{"a": {"p1": null}}'), drafts and says(drafts)).run(request)
    assert bad.ending.code == "invalid_grammar"


def test_a_grammar_that_keeps_taking_too_long_fails(monkeypatch):
    ticks = itertools.count(0, 0.05)
    monkeypatch.setattr("worker.sampling.grammar.time.thread_time", lambda: next(ticks))
    result = Rig(speculate="auto").run(constrained())
    assert "takes too long" in result.ending.message
    assert len(result.ids) < 30


@pytest.mark.parametrize("rig", RIGS)
def test_logprobs_are_the_models_own_with_any_drafter(rig):
    request = replace(job(temperature=2.0, logit_bias={ord("q"): 5.0}), logprobs=2)
    result = RIGS[rig]().run(request)
    assert result.logprobs == Rig().run(request).logprobs
    for at, found in enumerate(result.logprobs):
        logits = babble([*request.prompt, *result.ids[:at]]).astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum())
        assert (found.id, found.piece) == (result.ids[at], bytes([found.id]))
        assert found.logprob == pytest.approx(expected[found.id], abs=1e-5)
        assert [each.id for each in found.top] == list(np.argsort(-logits)[:2])


@pytest.mark.parametrize(("reply", "shown"), [([97, 258, 98, 99], [97, 258]), ([97, 98], [97, 98])])
def test_logprobs_hold_nothing_after_a_stop_nor_the_end_token(reply, shown):
    result = Rig(says(reply), says(reply)).run(replace(job(stop=["STOP"]), logprobs=0))
    assert [each.id for each in result.logprobs] == shown
    assert result.ending.stop == ("STOP" if 258 in reply else None)


def test_an_impossible_token_has_a_logprob_that_json_can_hold():
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[97] = 0
    (first,) = Rig(lambda _: logits).run(replace(job(max_tokens=1), logprobs=2)).logprobs
    assert first.top[0] == Logprob(97, b"a", 0.0, [])
    assert first.top[1].logprob == -9999


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ({"least_indent": 2}, "a\n  b\n\t\tc\n "),
        ({"soft_seconds": 0.01}, "a\n"),
        ({"soft_seconds": 9.0}, None),
    ],
)
def test_an_editor_can_end_a_reply_at_an_outdent_or_after_a_line_and_a_time(limit, text):
    reply = "a\n  b\n\t\tc\n d"
    result = Rig(says(reply.encode())).run(replace(job(), **limit))
    assert (result.text, result.ending.reason) == ((text, "length") if text else (reply, "stop"))


def test_choices_that_stay_out_of_the_cache_prefill_their_prompt_once():
    rig, prompt = Rig(), bytes(range(100))
    rig.run(*[replace(job(name, prompt, 5, scope=None), family="a") for name in "abc"])
    evaluated = sum(len(span.tokens) for spans in rig.target.passes for span in spans)
    assert (evaluated, rig.target.used_cells) == (len(prompt) + 2 + 3 * 4, 0)
