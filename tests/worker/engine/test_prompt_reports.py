"""What a worker tells of a prompt before the reply: its logprobs, and its prefill's progress."""

from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from common.protocol.messages import Declined, Logprob, Progress, Tokens
from tests.support.scripted import EOS, Rig, babble, job, says
from worker.config import Caching
from worker.link.outbox import Outbox

PROMPT = bytes(np.random.default_rng(0).integers(97, 123, 300).tolist())
CACHING = Caching(is_on=True, min_reused_chunk=8)


class Listener(Rig):
    """Keeps every event, and checks each pass against a small limit on rows of logits."""

    def __init__(self, *arguments, max_outputs=24, **options):
        super().__init__(*arguments, caching=CACHING, **options)
        self.target.max_outputs, self.events = max_outputs, []
        self.target.during_pass = self._check_outputs
        take = self.engine.take_events

        def take_and_keep():
            self.events += (events := take())
            return events

        self.engine.take_events = take_and_keep

    def _check_outputs(self):
        assert sum(span.outputs for span in self.target.passes[-1]) <= self.target.max_outputs

    def tokens(self, request_id="a"):
        return [e for each, e in self.events if each == request_id and isinstance(e, Tokens)]

    def scores(self, request_id="a"):
        return self.results[request_id].prompt_logprobs


def scoring(id="a", prompt=PROMPT, max_tokens=3, **fields):
    return replace(job(id, prompt, max_tokens), logprobs=1, scores_prompt=True, **fields)


def assert_exact(scores, prompt=PROMPT, start=0):
    assert [each.id for each in scores] == list(prompt[start:])
    for position, score in enumerate(scores, start):
        if position:
            logits = babble(list(prompt[:position])).astype(np.float64)
            expected = logits - np.logaddexp.reduce(logits)
            assert score.logprob == pytest.approx(expected[score.id], abs=1e-4)
            assert [each.id for each in score.top] == [expected.argmax()]


@pytest.mark.parametrize("max_outputs", [1, 24, 128])
@pytest.mark.parametrize("length", [1, 2, 25, 300])
def test_each_token_of_a_prompt_is_scored_in_chunks_of_any_size(length, max_outputs):
    rig = Listener(max_outputs=max_outputs)
    reply = rig.run(scoring(prompt=PROMPT[:length]))
    assert_exact(rig.scores(), PROMPT[:length])
    assert reply.ids == Rig().run(job(prompt=PROMPT[:length], max_tokens=3)).ids


def test_a_cached_prompt_is_scored_in_full_and_stays_cached_for_others():
    rig = Listener()
    rig.run(job("before", b"xy" + PROMPT[:250]), job("same", PROMPT))
    assert rig.run(scoring()).ending.timings.cached == 0
    assert_exact(rig.scores())
    rig.run(scoring("b", PROMPT[::-1]))
    assert rig.run(job("after", PROMPT[::-1])).ending.timings.cached == len(PROMPT) - 1


def test_scoring_shares_passes_with_other_scoring_prefill_and_drafts():
    rig = Listener(babble, babble)
    rig.admit(job("decoding", max_tokens=200))
    rig.step(2)
    rig.run(job("plain", PROMPT), scoring(), scoring("b", PROMPT[:150]))
    assert_exact(rig.scores())
    assert_exact(rig.scores("b"), PROMPT[:150])
    assert rig.results["decoding"].ids == Rig().run(job(max_tokens=200)).ids


def test_a_preempted_prompt_is_scored_once():
    rig = Listener(cells=345, max_outputs=4)
    rig.admit(job("older", max_tokens=120))
    rig.run(scoring())
    assert rig.engine.metrics.preemptions._value.get() > 0
    assert_exact(rig.scores())


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("scored", [1, 100, 299, 300])
def test_after_a_failover_only_the_rest_is_scored(scored, is_cached):
    rig = Listener()
    rig.run(job("before", PROMPT if is_cached else b"#"))
    reply = rig.run(scoring(scored=scored))
    assert_exact(rig.scores(), start=scored)
    assert reply.ending.timings.cached == (scored - 1) * is_cached


def test_an_end_token_has_a_logprob_after_a_scored_prompt():
    assert [each.id for each in Rig(says(b"", 3)).run(scoring(prompt=b"abc")).logprobs] == [EOS]


def test_logits_that_are_not_finite_give_no_scores():
    rig = Listener(lambda c: babble(c) * (np.nan if c == list(PROMPT[:5]) else 1))
    assert isinstance(rig.run(scoring()).ending, Declined)
    assert not rig.scores()


def test_progress_runs_from_the_cached_tokens_to_the_whole_prompt_before_the_reply():
    rig = Listener()
    rig.run(job("before", PROMPT[:40] + b"#"))
    rig.run(replace(job(prompt=PROMPT, max_tokens=2), reports_progress=True))
    *reports, _, _ = [event.progress for event in rig.tokens()]
    assert reports[0] == Progress(total=300, cache=40, processed=40, time_ms=0)
    assert reports[-1] == replace(reports[-1], total=300, cache=40, processed=300)
    assert len(reports) > 3
    for earlier, later in pairwise(reports):
        assert later.processed > earlier.processed
        assert later.time_ms > earlier.time_ms
    assert not any(event.progress for event in rig.tokens("before"))


def test_a_begun_reply_reports_no_progress_after_a_failover():
    rig = Listener()
    rig.run(replace(job(prompt=PROMPT), reports_progress=True, written=[97]))
    assert not any(event.progress for event in rig.tokens())


def test_a_busy_outbox_joins_no_report_into_another_event():
    reports = [Tokens([], "", progress=Progress(1, 0, 1, 0))]
    reports += [Tokens([], "", prompt_logprobs=[Logprob(1, b"a", 0.0, [])])]
    outbox, steps = Outbox([]), [*reports, Tokens([2], "b"), Tokens([3], "c")]
    outbox.put([(str(request), each) for each in steps for request in range(20)], outbox.status, 0)
    sent = [event for request_id, event in outbox.take()[0] if request_id == "0"]
    assert sent == [*reports, Tokens([2, 3], "bc")]
