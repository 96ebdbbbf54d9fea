"""The whole step, exactly, on a scripted model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.protocol.messages import Failed, SlotReport
from tests.support.scripted import (
    EOS,
    SIZE,
    Rig,
    always_wrong,
    babble,
    cpu_cost,
    flat_cost,
    job,
    perfect,
    right_sometimes,
    says,
    sure_of,
)

DRAFTS = {
    "perfect": perfect(babble),
    "the target itself": babble,
    "always wrong": always_wrong,
    "half right": right_sometimes(babble, 0.5),
}
SAMPLINGS = {
    "greedy": {},
    "sampled": {"temperature": 1.0, "seed": 7},
    "truncated": {"temperature": 1.3, "seed": 8, "top_k": 9, "top_p": 0.9, "min_p": 0.02},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.7, "repeat_penalty": 1.4},
    "bias": {"logit_bias": {ord("e"): 4.0}, "banned": [ord("q")], "temperature": 0.5},
}


def alone(request):
    return Rig().run(request).text


@pytest.mark.parametrize("speculate", [1, 5, "auto"])
@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_no_draft_changes_the_text(sampling, draft, speculate):
    request = job(max_tokens=60, **SAMPLINGS[sampling])
    result = Rig(draft=DRAFTS[draft], speculate=speculate).run(request)
    assert result.text == alone(request)
    assert len(result.ids) == 60


@pytest.mark.parametrize("speculate", [5, "auto"])
@pytest.mark.parametrize("draft", [None, always_wrong])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_lookup_does_not_change_the_text(sampling, draft, speculate):
    def repetitive(context):
        return 3 * babble(context[-2:])

    request = job(max_tokens=200, **SAMPLINGS[sampling])
    result = Rig(repetitive, draft, speculate=speculate, cost=flat_cost).run(request)
    assert result.text == Rig(repetitive).run(request).text
    assert result.ending.timings.proposed > 0


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_draft_with_the_targets_logits_is_always_accepted(sampling):
    """So the drafter uses the same noise, penalties and bias as the target."""
    result = Rig(draft=babble, speculate=4).run(job(max_tokens=41, **SAMPLINGS[sampling]))
    assert (result.ending.timings.proposed, result.ending.timings.accepted) == (32, 32)
    assert result.steps == 1 + 8


def test_four_busy_slots_share_each_draft_pass_and_one_target_pass():
    rig = Rig(draft=perfect(babble), speculate=3)
    rig.admit(*(job(name, name.encode()) for name in "abcd"))
    rig.step()
    assert rig.draft.passes == []  # drafting never delays a first token
    rig.target.passes.clear()
    rig.step()
    (spans,) = rig.target.passes
    assert [(len(span.tokens), span.outputs) for span in spans] == [(4, 4)] * 4
    assert [len(spans) for spans in rig.draft.passes] == [4, 4, 4]


def test_the_draft_reads_no_prompt_while_another_request_waits_for_its_first_token():
    rig = Rig(draft=perfect(babble))
    rig.admit(job("a", b"a" * 20), job("b", b"b" * 200))
    while not rig.results["b"].ids:
        rig.step()
    assert len(rig.results["a"].ids) > 1
    assert rig.draft.passes == []


@pytest.mark.parametrize("speculate", [5, "auto"])
def test_rejected_tokens_leave_both_models(speculate):
    def script(context):
        """It mostly repeats itself, so that lookup and the draft model take turns."""
        return babble(context if len(context) % 23 < 4 else context[-1:])

    rig = Rig(script, right_sometimes(script, 0.8), speculate=speculate, cost=flat_cost)
    rig.admit(job(max_tokens=1000))
    for _ in range(50):
        rig.step()
        text = [*b">", *rig.results["a"].ids]
        assert rig.target.memory.tokens(0) == text[:-1]
        assert rig.draft.memory.tokens(0) == text[: rig.draft.used_cells]


@pytest.mark.parametrize(("stop", "token"), [(["STOP"], 258), ([], EOS)])
def test_a_stop_inside_an_accepted_draft_ends_the_reply_there(stop, token):
    script = says([*b"ab", token, *b"cde"])
    rig = Rig(script, script, speculate=8)
    result = rig.run(job(max_tokens=5, stop=stop))
    assert (result.text, result.ids, result.ending.reason) == ("ab", [*b"ab", token], "stop")
    assert result.steps == 2
    assert rig.target.used_cells == rig.draft.used_cells == 0


def test_a_token_that_holds_text_and_a_stop_string_gives_the_text():
    assert Rig(says([*b"ok", 257, *b"no"])).run(job(stop=["\n"])).text == "ok?"


@pytest.mark.parametrize("max_tokens", [3, 40])
def test_half_a_stop_string_is_flushed_at_the_end(max_tokens):
    assert Rig(says([*b"go", 260])).run(job(stop=["STOP"], max_tokens=max_tokens)).text == "goST"


def test_max_tokens_inside_a_character_leaves_no_replacement():
    result = Rig(says([*b"a", 259, "한".encode()[2]])).run(job(max_tokens=2))
    assert (result.text, result.ending.reason) == ("a", "length")


def test_ignore_eos_runs_to_max_tokens():
    result = Rig(says(b"hi")).run(job(ignore_eos=True, max_tokens=9))
    assert (len(result.ids), result.ending.reason) == (9, "length")
    assert EOS not in result.ids


@pytest.mark.parametrize("sizes", [(SIZE + 16, SIZE), (SIZE, SIZE + 16)])
def test_a_padded_pair_works_when_one_model_picks_an_id_that_the_other_lacks(sizes):
    def script(size):
        return lambda context: sure_of(size - 1 if len(context) % 5 == 0 else ord("x"), size)

    request = job(logit_bias={sizes[0] - 1: 1.0}, presence_penalty=0.1, repeat_penalty=1.1)
    result = Rig(script(sizes[0]), script(sizes[1]), sizes=sizes).run(request)
    assert result.ids == Rig(script(sizes[0]), sizes=sizes).run(request).ids
    assert sizes[0] - 1 in result.ids
    assert result.ending.timings.accepted > 0


@pytest.mark.parametrize(("prompt_length", "steps"), [(500, 0), (500, 2), (3, 4)])
def test_a_cancel_frees_slot_and_sequences_before_the_next_step(prompt_length, steps):
    rig = Rig(draft=perfect(babble))
    rig.admit(job("a", b"a"), job("b", b"B" * prompt_length))
    rig.step(steps)
    rig.cancel("b")

    assert rig.results["b"].ending.reason == "abort"
    assert rig.engine.report()[1] == SlotReport(n_ctx=4096, pool_used_cells=rig.target.used_cells)
    assert rig.target.memory.tokens(1) == rig.draft.memory.tokens(1) == []
    passes = len(rig.target.passes)
    rig.run()
    assert all([span.sequence for span in spans] == [0] for spans in rig.target.passes[passes:])
    assert rig.results["a"].text == alone(job("a", b"a"))


def test_cancelling_what_has_ended_does_nothing():
    rig = Rig()
    result = rig.run(job())
    rig.cancel("a")
    assert result.ending.reason == "length"


def test_a_full_pool_pauses_the_younger_request_and_fails_none():
    rig = Rig(draft=perfect(babble), cells=256)
    requests = [job(name, name.encode() * 20, max_tokens=180) for name in "ab"]
    rig.run(*requests)
    for request in requests:
        assert rig.results[request.id].text == alone(request)
    assert "paceline_num_preemptions_total 1.0" in rig.engine.metrics.text()


@pytest.mark.parametrize("max_tokens", [40, 5000])
def test_a_request_may_fill_the_whole_pool_and_then_ends_with_length(max_tokens):
    result = Rig(draft=perfect(babble), cells=64).run(job(prompt=b"x" * 24, max_tokens=max_tokens))
    assert (len(result.ids), result.ending.reason) == (40, "length")


def test_a_long_prompt_is_read_in_chunks_beside_a_running_stream():
    rig = Rig(draft=right_sometimes(babble, 0.7), speculate=3)
    rig.admit(job("a", max_tokens=1000))
    rig.step(3)
    rig.admit(job("b", b"B" * 1500, max_tokens=30))
    while not rig.results["b"].ending:
        before, steps = rig.clock.now, rig.results["a"].steps
        rig.step()
        assert rig.results["a"].steps == steps + 1
        assert rig.clock.now - before < 9 * cpu_cost(1)
    assert rig.results["b"].text == alone(job("b", b"B" * 1500, max_tokens=30))


@pytest.mark.parametrize(
    "bad",
    [
        job("bad", []),
        job("bad", [SIZE]),
        job("bad", b"x" * 4096),
        job("bad", logit_bias={SIZE: 1.0}),
        job("bad", banned=list(range(SIZE))),
    ],
)
def test_a_bad_job_fails_alone(bad):
    rig = Rig(draft=perfect(babble))
    assert rig.run(job(), bad).text == alone(job())
    assert isinstance(rig.results["bad"].ending, Failed)


def test_logits_that_are_not_numbers_fail_only_their_request():
    def script(context):
        return np.full(SIZE, np.nan) if context[0] == ord("n") else babble(context)

    rig = Rig(script)
    assert rig.run(job(), job("n", b"n", temperature=1.0)).text == alone(job())
    assert "finite" in rig.results["n"].ending.message


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(
        st.one_of(
            st.tuples(st.just("admit"), st.integers(1, 50), st.integers(1, 45)),
            st.tuples(st.sampled_from(["step", "cancel"]), st.integers(0, 6), st.just(0)),
        ),
        min_size=5,
        max_size=30,
    ),
    st.sampled_from([4, "auto"]),
)
def test_any_mix_of_arrivals_cancels_and_pauses_keeps_every_text(actions, speculate):
    rig = Rig(draft=right_sometimes(babble, 0.8), cells=96, slots=3, speculate=speculate)
    requests = []
    for action, number, max_tokens in actions:
        running = [request.id for request in requests if not rig.results[request.id].ending]
        if action == "admit" and len(running) < 3:
            name = str(len(requests))
            requests.append(job(name, [len(requests)] * number, max_tokens, temperature=0.4))
            rig.admit(requests[-1])
        elif action == "cancel" and running:
            rig.cancel(running[number % len(running)])
        for _ in range(number if action == "step" else 0):
            rig.step(not rig.engine.is_idle)
        report = rig.engine.report()
        assert sum(slot.kv_cells for slot in report) == rig.target.used_cells
        assert sum(slot.draft_kv_cells for slot in report) == rig.draft.used_cells
    rig.run()

    assert rig.target.used_cells == rig.draft.used_cells == 0
    for request in requests:
        result, whole = rig.results[request.id], alone(request)
        assert result.text == (
            whole[: len(result.ids)] if result.ending.reason == "abort" else whole
        )
