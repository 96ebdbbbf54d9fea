"""The packing of inputs into passes, on a model whose vector is the sum of an input's tokens."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import DamagedModelError
from common.protocol.messages import Declined, Failed, Finished, Job
from worker.embedding.engine import EmbeddingEngine, EmbeddingParts

POISON = 99  # it spoils the whole pass, as a NaN can through attention


class Summing:
    vocabulary_size, longest_input, batch_size, max_sequences = 100, 40, 16, 5

    def __init__(self, can_split=False):
        self.can_split, self.passes, self.held, self.is_damaged = can_split, [], {}, False

    def embed(self, pieces):
        self.passes.append([list(piece.tokens) for piece in pieces])
        size = sum(len(piece.tokens) for piece in pieces)
        assert 0 < size <= self.batch_size or (len(pieces) == 1 and not self.can_split)
        assert len({piece.sequence for piece in pieces}) == len(pieces)
        is_spoilt = self.is_damaged or any(POISON in piece.tokens for piece in pieces)
        outputs = []
        for piece in pieces:
            before = self.held.pop(piece.sequence, [])
            assert piece.sequence < self.max_sequences
            assert piece.position == len(before)
            if not piece.is_last:
                self.held[piece.sequence] = [*before, *piece.tokens]
            total = np.nan if is_spoilt else sum(before) + sum(piece.tokens)
            outputs.append(np.array([[total]], np.float32))
        assert len(self.held) <= 1
        return outputs

    def clear(self):
        self.held.clear()


def job(name, inputs):
    lengths = list(map(len, inputs))
    return Job(id=name, prompt=list(chain(*inputs)), max_tokens=0, input_lengths=lengths)


def engine_with(model, **jobs):
    engine = EmbeddingEngine(EmbeddingParts(model=model, slot_count=8))
    for name, inputs in jobs.items():
        engine.admit(job(name, inputs))
    return engine


def finish(engine):
    while not engine.is_idle:
        engine.step()
    return dict(engine.take_events())


def sums(ending):
    return np.frombuffer(ending.vectors, "<f4").tolist()


inputs = st.lists(st.lists(st.integers(0, 98), min_size=1, max_size=40), min_size=1, max_size=7)


@given(st.lists(inputs, min_size=1, max_size=5), st.booleans(), st.integers(0, 6))
def test_each_input_gets_its_own_vector_whatever_is_cancelled_beside_it(jobs, can_split, steps):
    model = Summing(can_split)
    jobs = {str(number): each for number, each in enumerate(jobs)}
    engine = engine_with(model, cancelled=[[1] * 40] * 7, **jobs)
    for _ in range(steps):
        engine.step()
    engine.cancel("cancelled")
    endings = finish(engine)
    assert endings.pop("cancelled") == Finished("abort")
    assert {name: sums(each) for name, each in endings.items()} == {
        name: list(map(sum, each)) for name, each in jobs.items()
    }
    assert not model.held


def test_jobs_share_a_pass():
    model = Summing()
    finish(engine_with(model, a=[[1] * 6], b=[[2] * 3, [3] * 2], c=[[4] * 4]))
    assert model.passes == [[[4] * 4, [2] * 3, [3] * 2, [1] * 6]]


@pytest.mark.parametrize("long", [[[1] * 16] * 9, [[1] * 40]])
def test_a_short_job_passes_a_long_one_which_still_ends_under_a_stream_of_them(long):
    engine = engine_with(Summing(can_split=True), long=long)
    engine.step()
    ended = []
    for number in range(40):
        engine.admit(job(str(number), [[2] * 15]))
        engine.step()
        ended += [name for name, _ in engine.take_events()]
    assert ended[0] == "0"
    assert "long" in ended


def test_a_long_input_gets_its_turn_among_shorter_ones_that_are_split_too():
    engine = engine_with(Summing(can_split=True), long=[[1] * 40])
    for number in range(20):
        engine.admit(job(str(number), [[2] * 20]))  # each is under way in the oldest's pass
        engine.step()
        engine.step()
    assert "long" in dict(engine.take_events())


def test_only_the_job_that_causes_a_nan_is_declined():
    engine = engine_with(Summing(can_split=True), a=[[1, 2]], bad=[[3, POISON]], c=[[1] * 30])
    endings = finish(engine)
    assert isinstance(endings["bad"], Declined)
    assert (sums(endings["a"]), sums(endings["c"])) == ([3], [30])


def test_a_model_that_gives_only_nans_stops_the_worker():
    model = Summing()
    model.is_damaged = True
    with pytest.raises(DamagedModelError):
        engine_with(model, a=[[1]]).step()


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Job(id="bad", prompt=[1], max_tokens=5), "cannot generate"),
        (job("bad", [[1], []]), "empty input"),
        (job("bad", [[100]]), "outside the vocabulary"),
        (job("bad", [[1] * 41]), "41 tokens, but the worker's context holds 40"),
    ],
)
def test_a_bad_job_fails_alone(bad, words):
    engine = engine_with(Summing(), good=[[4]])
    engine.admit(bad)
    endings = finish(engine)
    assert isinstance(endings["bad"], Failed)
    assert words in endings["bad"].message
    assert sums(endings["good"]) == [4]
