"""Qwen3.5 as people run it: a hybrid with its own MTP head, four slots and the prompt cache."""

import pytest

from tests.support import head_fixtures
from tests.support.checkpoints import model_config
from tests.support.heads import write_pair
from tests.support.micro_batches import MicroBatches
from tests.support.scripted import Driver, job
from tests.worker.kv.real_models import VOCABULARY, Model
from tests.worker.kv.traffic import count_calls
from worker.config import Caching, Drafting, HeadConfig
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.head_startup import load_head
from worker.kv.cache import PrefixCache
from worker.kv.host import HostTier
from worker.kv.pool import KvPool
from worker.speculation.speculator import Speculator

FIRST_TURN, SECOND_TURN = 7, 17  # tokens of the recorded reply


@pytest.mark.parametrize(
    "states",
    [
        {"rollback_states": 3, "checkpoints": 1, "snapshots": 12},
        {"rollback_states": 3, "snapshots": 0},  # so the first turns come back from RAM
        {"rollback_states": 1, "checkpoints": 4, "snapshots": 12},  # so a rejection is replayed
    ],
    ids=["pool", "ram", "checkpoints"],
)
def test_after_cache_hits_four_slots_verify_llama_servers_drafts_in_one_micro_batch(
    states, tmp_path, monkeypatch, cleanup
):
    path, recorded = write_pair(tmp_path, "mtp-hybrid").target, head_fixtures.load("mtp-hybrid")
    config = model_config(path, threads=1, caches_prompts=True, loads_mtp=True, **states)
    with MicroBatches(monkeypatch) as seen:
        target = seen.watch(Model(config))
    cleanup.callback(target.close)
    model = load_head(HeadConfig(kind="mtp", model=config), target, 3)
    parts = EngineParts(
        target=PrefixCache(KvPool(model, target.curve, target.clock), HostTier(2**24)),
        vocabulary=VOCABULARY,
        slot_count=4,
        drafting=Drafting(max_length=3, is_fixed=True),
        caching=Caching(is_on=True),
    )
    driver = Driver(build_engine(parts))
    driver.run(*(job(f"first {n}", r.prompt, FIRST_TURN) for n, r in enumerate(recorded)))
    driver.run(*(job(f"other {n}", [1, 70 + n] * 9, 2) for n in range(2)))

    propose, drafted = Speculator.propose, {}

    def noting(*arguments):
        drafts = propose(*arguments)
        for slot, draft in drafts.items():
            drafted[slot.job.id, len(slot.tokens)] = [each.token for each in draft]
        return drafts

    monkeypatch.setattr(Speculator, "propose", noting)
    seen.passes.clear()
    restores = count_calls(monkeypatch, KvPool, "restore")
    prompts = [each.prompt + each.reply[:FIRST_TURN] for each in recorded]
    driver.run(*(job(str(n), prompt, SECOND_TURN) for n, prompt in enumerate(prompts)))

    compared = 0
    for number, each in enumerate(recorded):
        result = driver.results[str(number)]
        assert result.ids == each.reply[FIRST_TURN:][:SECOND_TURN]
        assert result.ending.timings.cached >= len(prompts[number]) - 4
        for at, theirs in each.drafts.items():
            if len(ours := drafted.get((str(number), at), [])) == 3:
                assert ours[: len(theirs)] == theirs
                compared += 1
    has_rollback = states["rollback_states"] == 3
    assert compared >= (20 if has_rollback else 1)  # a replay shifts where the drafts begin
    assert bool(restores) == (not states["snapshots"])
    verified = [(spans, sizes) for spans, sizes in seen.passes if spans[0].outputs > 1]
    assert all(len(sizes) == 1 for _, sizes in verified)
    together = sum(len(spans) == 4 and sizes == [16] for spans, sizes in verified)
    assert together >= (7 if has_rollback else 1)

    # Wherever a draft began, it is that of a request which has just prefilled the same text.
    for (name, at), draft in list(drafted.items()):
        each, fresh = recorded[int(name)], f"fresh {name} {at}"
        driver.run(job(fresh, (each.prompt + each.reply)[: at - 1], 5, scope=None))
        assert draft == drafted[fresh, at][: len(draft)]
