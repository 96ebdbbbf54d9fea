"""`paceline pair` on recurrent and hybrid models."""

import pytest

from paceline.pair.candidates import Candidate
from paceline.pair.ranking import Ranking, Workload
from paceline.settings.build_worker_config import worker_config
from tests.support.architectures import write_gguf
from tests.support.settings import settings
from worker.config import Drafting
from worker.simulation.replay import Replay
from worker.simulation.traces import Recording, Rollback, Trace


@pytest.mark.parametrize(
    ("kind", "other"), [("delta-net", "recurrent"), ("mamba-hybrid", "hybrid")]
)
def test_a_hybrid_target_is_judged_with_recurrent_draft_models(kind, other, tiny_model, tmp_path):
    paths = {
        each: write_gguf(tmp_path / f"{each}.gguf", each, tiny_model) for each in (kind, other)
    }
    given = settings(f"-m {paths[kind]} -c 512 -b 64 -t 1")
    candidates = [Candidate(name, path, None) for name, path in paths.items()]
    prompts = [{"messages": [{"role": "user", "content": text}]} for text in ("Why?", "Count.")]
    ranking = Ranking(worker_config(given, tmp_path), candidates, [given])
    trials = {each.name: each for each in ranking.measure(Workload(prompts, 20, 0.0))}
    assert all(each.speedup > 0 and not each.problem for each in trials.values())
    assert trials[kind].agreement > 0.9 > 0.2 > trials[other].agreement


def test_a_replay_pays_for_what_a_recurrent_target_cannot_roll_back():
    reply = list(range(1000, 1120))
    trace = Trace([1, 2], reply, [(token + (token % 7 == 0), 0.9) for token in reply])

    def seconds(rollback):
        recording = Recording([trace], {1: 0.1, 32: 0.12}, {1: 0.002, 32: 0.01}, rollback)
        return Replay(recording).run(Drafting(max_length=8), 1).decode

    assert seconds(None) < 0.8 * seconds(Rollback(3, 0)) < 0.8 * seconds(Rollback(1, 0))
    assert seconds(None) < 0.8 * seconds(Rollback(0, 1)) < 0.4 * seconds(Rollback(0, 0))
