"""Every kind of head, in the engine, against what llama-server drafted on the same files."""

from functools import cache, partial

import numpy as np
import pytest
from msgspec.structs import replace

from common.model_file.gguf_header import GgufHeader
from common.model_file.heads import head_kind
from tests.support.checkpoints import model_config
from tests.support.head_fixtures import DRAFT_LENGTH, MIN_CONFIDENCE, REPLY_LENGTH, load
from tests.support.heads import PAIRS, write_pair
from tests.support.scripted import Driver, job
from tests.worker.kv.real_models import EXACT, VOCABULARY, Model
from tests.worker.kv.traffic import count_calls
from worker.config import Caching, Drafting, HeadConfig
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.head_startup import load_head
from worker.kv.cache import PrefixCache
from worker.kv.host import HostTier
from worker.kv.pool import KvPool

every_kind = pytest.mark.parametrize("name", PAIRS)


class Rig(Driver):
    """An engine with a head at a fixed length. It notes each draft, by request and position."""

    def __init__(self, pair, cleanup, *, cells=512, min_confidence=0.0, has_head=True):
        config = partial(model_config, cells=cells, micro_batch_size=32, **EXACT)
        states = {"caches_prompts": True, "rollback_states": DRAFT_LENGTH}
        model = target = Model(config(pair.target, loads_mtp=not pair.head, **states))
        cleanup.callback(target.close)
        drafting = None
        if has_head:
            kind = head_kind(GgufHeader.read(pair.head)) if pair.head else "mtp"
            head = HeadConfig(kind=kind, model=config(pair.head or pair.target))
            model = load_head(head, target, DRAFT_LENGTH)
            self.head = model.follower.head
            drafting = Drafting(
                max_length=DRAFT_LENGTH, min_confidence=min_confidence, is_fixed=True
            )
        self.pool = KvPool(model, target.curve, target.clock)
        parts = EngineParts(
            target=PrefixCache(self.pool, HostTier(2**24)),
            drafting=drafting,
            vocabulary=VOCABULARY,
            slot_count=4,
            caching=Caching(is_on=True, host_bytes=2**24),
        )
        super().__init__(build_engine(parts))
        self.drafts, self.most_at_once = {}, 0
        self._propose, self.engine._speculator.propose = self.engine._speculator.propose, self._note

    def _note(self, *arguments):
        drafts = self._propose(*arguments)
        for slot, draft in drafts.items():
            if draft:
                noted = self.drafts.setdefault(slot.job.id, {})
                noted[len(slot.tokens)] = [each.token for each in draft]
        self.most_at_once = max(self.most_at_once, sum(map(bool, drafts.values())))
        return drafts

    def assert_as_recorded(self, name, requests, least=15):
        """A draft depends only on the text before it. A full batch or pool can shorten one, which
        may move the later ones to positions that were not recorded."""
        compared = 0
        for request, recording in zip(requests, load(name), strict=True):
            text = request.prompt + request.written + self.results[request.id].ids
            assert text == recording.prompt + recording.reply
            for at, draft in self.drafts.get(request.id, {}).items():
                if recorded := recording.drafts.get(at):
                    assert draft == recorded[: len(draft)], f"{request.id} drafts otherwise at {at}"
                    compared += draft == recorded
        assert compared >= least


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    return cache(partial(write_pair, tmp_path_factory.mktemp("heads")))


@pytest.fixture
def rig(pair_of, cleanup):
    return lambda name, **options: Rig(pair_of(name), cleanup, **options)


def requests(name, prefix="", known=0, **sampling):
    """The recorded prompts, each followed by the first `known` tokens of its reply."""
    return [
        job(f"{prefix}{n}", each.prompt + each.reply[:known], REPLY_LENGTH - known, **sampling)
        for n, each in enumerate(load(name))
    ]


def greedy(name, prefix="", known=0):
    return requests(name, prefix, known, temperature=0)


def drafts_alone(engine, name):
    for request in greedy(name):
        engine.run(request)
    return [engine.drafts.get(request.id, {}) for request in greedy(name)]


@every_kind
def test_a_request_alone_has_every_one_of_llama_servers_drafts(name, rig):
    engine = rig(name)
    assert drafts_alone(engine, name) == [each.drafts for each in load(name)]
    engine.assert_as_recorded(name, greedy(name))


@every_kind
def test_hidden_states_that_are_off_by_one_position_change_the_drafts(name, rig):
    """This shows that the comparison above can fail, for every kind."""
    engine = rig(name)
    states = engine.head.target_states
    engine.head.target_states = lambda spans: np.roll(states(spans), 1, axis=0)
    engine.run(*greedy(name))
    assert [engine.results[str(n)].ids for n in range(4)] == [each.reply for each in load(name)]
    with pytest.raises(AssertionError, match="drafts otherwise"):
        engine.assert_as_recorded(name, greedy(name), least=0)


@every_kind
def test_four_slots_draft_together_and_again_after_cache_hits(name, rig):
    engine = rig(name)
    for jobs in greedy(name), greedy(name, "again"), greedy(name, "longer", known=7):
        engine.run(*jobs)
        engine.assert_as_recorded(name, jobs)
    assert engine.most_at_once == 4
    for request_id in "again3", "longer3":
        assert engine.results[request_id].ending.timings.cached > 50


@every_kind
def test_drafts_are_the_same_after_a_pause_in_host_memory(name, rig, monkeypatch):
    calls = count_calls(monkeypatch, KvPool, "restore")
    engine = rig(name, cells=100)
    engine.run(*greedy(name))
    engine.assert_as_recorded(name, greedy(name))
    assert "paceline_num_preemptions_total 0.0" not in engine.engine.metrics.text()
    assert calls["restore"]


@every_kind
def test_drafts_are_the_same_after_a_failover(name, rig):
    first, second = rig(name), rig(name)
    first.admit(*greedy(name))
    while not all(first.results[each.id].ids for each in greedy(name)):
        first.step()
    inherited = [replace(each, written=first.results[each.id].ids) for each in greedy(name)]
    second.run(*inherited)
    second.assert_as_recorded(name, inherited)


@every_kind
def test_sampled_text_is_the_same_as_with_no_draft(name, rig):
    jobs = requests(name, temperature=1.0, seed=3)[:2]
    plain, drafted = rig(name, has_head=False), rig(name)
    for engine in plain, drafted:
        engine.run(*jobs)
    assert [drafted.results[each.id].ids for each in jobs] == [
        plain.results[each.id].ids for each in jobs
    ]
    assert sum(drafted.results[each.id].ending.timings.accepted for each in jobs) > 1


def test_dsparks_confidences_cut_drafts_where_llama_server_does(rig):
    engine, name = rig("dspark", min_confidence=MIN_CONFIDENCE), "dspark-confident"
    assert drafts_alone(engine, name) == [each.drafts for each in load(name)]


def test_gemma_4_drafts_while_cached_prompts_fill_the_pool(rig):
    """llama.cpp looks for free cells for this head's tokens, though it writes none."""
    engine = rig("gemma4", cells=256)
    for first in range(10, 18):
        engine.run(job(f"filler{first}", range(first, first + 31), 2))
    assert engine.pool.empty_cells == 0
    engine.run(*greedy("gemma4"))
    engine.assert_as_recorded("gemma4", greedy("gemma4"))
