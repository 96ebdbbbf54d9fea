"""Stop strings that apply only in content, and the reasoning budget, in the engine."""

import json

import pytest
from msgspec.structs import replace

from common.protocol.capabilities import needs_of
from common.protocol.messages import Failed
from common.protocol.sections import ReasoningBudget, Section
from gateway.output.formats import HARMONY, HERMES
from gateway.output.grammar import constrain
from gateway.output.sections import reasoning_endings, sections_of
from gateway.output.syntax import Syntax
from gateway.request import Format, Tool, Tools
from tests.gateway.output.test_parser import parse
from tests.support.scripted import EOS, Rig, always_wrong, babble, job, says, sure_of
from tests.support.tools import hermes_call

THINK = Syntax(reasoning=("<think>", "</think>"))
OPEN = replace(THINK, is_reasoning=True)
TOOLS = Tools([Tool("f", "", {"type": "object", "properties": {"a": {"type": "string"}}})])
CALLING = constrain(THINK, HERMES, TOOLS, None)[1]
CHANNELS = Syntax(reasoning=HARMONY.reasoning, content=HARMONY.content)
(ANALYSIS, NEXT), FINAL = HARMONY.reasoning, HARMONY.content.openings[0]
CALL = hermes_call("f", '{"a": "x"}')


def job_with(syntax, budget=None, grammar=None, **options):
    endings = [list(each.encode()) for each in reasoning_endings(syntax, must_call=False)]
    return replace(
        job(**{"max_tokens": 200} | options),
        sections=sections_of(syntax),
        reasoning_budget=None if budget is None else ReasoningBudget(budget, endings),
        grammar=grammar,
        shows_tags=True,
    )


def run_every_way(script, request):
    """Runs a job plainly, with drafts, and with a failover at many tokens. All must agree."""
    rig = Rig(script)
    rig.admit(request)
    result, texts = rig.results[request.id], []
    while not rig.engine.is_idle:
        texts.append(result.text)
        rig.step()
    outcome = result.text, result.ending.reason, result.ending.stop
    for draft in (script, always_wrong):
        drafted = Rig(script, draft).run(request)
        assert (drafted.text, drafted.ending.reason, drafted.ending.stop) == outcome
    heir = Rig(script, script)
    for count, sent in list(enumerate(texts))[:: 1 + len(texts) // 25]:
        rest = heir.run(replace(request, id=str(count), written=result.ids[:count]))
        assert (sent + rest.text, rest.ending.reason, rest.ending.stop) == outcome
    return result


@pytest.mark.parametrize(
    ("syntax", "kept", "cut", "stop"),
    [
        (THINK, "<think>a x</think>b", " x c", " x"),
        (THINK, "\n<think>\na\n</think>\n\nb", "\nc", "\n"),
        (THINK, "", "<thin k", "<"),
        (OPEN, "a<</think>b", "<c", "<"),
        (OPEN, "a</think>b", "", "</think>"),
        (OPEN, "a</think>b", "", "ab"),
        (CALLING, f"So\n{CALL}\n{CALL}", "", "\n"),
        (CALLING, f"<think>x{CALL}", "", "x"),
        (CALLING, "a", "<tool", "<"),
        (CALLING, "a", "\n", "\n"),
        (CALLING, "a", f"x{CALL}", "x"),
        (CHANNELS, f"{ANALYSIS}an{NEXT}{FINAL}It is ", "an end", "an"),
    ],
)
def test_a_stop_string_counts_only_in_content(syntax, kept, cut, stop):
    result = run_every_way(says((kept + cut).encode()), job_with(syntax, stop=[stop]))
    assert (result.text, result.ending.stop) == (kept, stop if cut else None)


def test_a_stop_string_frees_its_slot_with_its_last_token_or_after_a_short_run_of_space():
    for syntax, stop, tokens in ((THINK, "b", 2), (THINK, "\n\n", 4), (CALLING, "\n\n", 12)):
        result = Rig(says(b"ab" + b"\n" * 99)).run(job_with(syntax, stop=[stop]))
        assert (len(result.ids), result.ending.stop) == (tokens, stop)


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3, "repeat_penalty": 1.3}])
def test_reasoning_ends_at_the_budget_and_an_answer_follows(budget, sampling):
    text = run_every_way(babble, job_with(OPEN, budget, max_tokens=22, **sampling)).text
    thought, answer = text.split("\n</think>")
    assert (len(thought), answer.isalpha()) == (budget, True)


@pytest.mark.parametrize(
    ("budget", "said", "start"),
    [
        (2, "<think>abcdef", "<think>ab\n</think>"),
        (0, "Plain words", "Plain words"),
        (5, "<think>ab</think>long answer", "<think>ab</think>long answer"),
        (3, "<think>ab</think>long answer", "<think>ab</think>long answer"),
        (2, "<think>a한bcd", "<think>a한\n</think>"),
        (2, "<think>" + "<" * 50, "<think>" + "<" * 34 + "\n</think>"),
        (2, f"<think>a{CALL}", f"<think>a{CALL}"),
    ],
)
def test_a_budget_counts_only_reasoning_and_cuts_no_character_or_marker(budget, said, start):
    syntax = CALLING if CALL in said else THINK
    request = job_with(syntax, budget, max_tokens=len(start.encode()))
    assert Rig(says(said.encode()), speculate="auto").run(request).text[: len(start)] == start


def test_an_answer_in_a_schema_follows_the_budget():
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "maxItems": 2}
    grammar, syntax = constrain(OPEN, None, None, Format("format", schema))
    result = run_every_way(babble, job_with(syntax, 4, grammar))
    (_, thought), (_, answer) = parse(syntax, [result.text])
    assert (len(thought), len(json.loads(answer)), result.ending.reason) == (4, 2, "stop")


def test_a_model_that_opens_its_reasoning_again_is_made_to_answer():
    def reasons_for_ever(context):
        block = bytes(context[1:]).decode().rpartition(NEXT)[2]
        if block.startswith(FINAL):
            return sure_of(EOS if block.endswith("!") else ord("!"))
        return sure_of(ord(ANALYSIS[len(block) :][:1] or "m"))

    grammar, syntax = constrain(CHANNELS, HARMONY.calls, TOOLS, None)
    result = Rig(reasons_for_ever, reasons_for_ever).run(job_with(syntax, 3, grammar))
    assert parse(syntax, [result.text]) == [("reasoning", "mmm"), ("content", "!")]


def test_a_forced_token_is_certain_after_the_samplers():
    request = replace(job_with(OPEN, 0, max_tokens=3), logprobs=1, post_sampling_probs=True)
    assert [each.logprob for each in Rig().run(request).logprobs] == [0, 0, 0]


def test_a_job_names_what_it_needs():
    assert needs_of(job_with(THINK, stop=["a"])) == {"content_stops"}
    assert needs_of(job_with(THINK, 3)) == {"reasoning_budget"}
    assert needs_of(job(stop=["a"])) == set()


@pytest.mark.parametrize(
    "fields",
    [
        {"sections": [Section("other", otherwise=0)]},
        {"sections": [Section("content", {"a": 1})]},
        {"sections": []},
        {"reasoning_budget": ReasoningBudget(0, [[10**6]])},
    ],
)
def test_a_job_that_cannot_be_followed_fails_alone(fields):
    assert isinstance(Rig().run(replace(job_with(OPEN, 0), **fields)).ending, Failed)
