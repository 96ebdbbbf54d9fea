"""Under random traffic, the pool's cell counts match the KV cache, and no reply changes."""

import pytest

from tests.support.scripted import Rig, babble, right_sometimes
from tests.worker.kv.traffic import POOL_CELLS, Traffic, audit, count_calls
from worker.config import Caching
from worker.kv.pool import KvPool


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_pools_counts_agree_with_the_kv_cache_after_every_action(seed, monkeypatch):
    rig = Rig(
        draft=right_sometimes(babble, 0.8),
        cells=POOL_CELLS,
        draft_cells=(POOL_CELLS, 100)[seed % 2],
        ids=(8, 256)[seed // 2 % 2],
        speculate=(3, "auto", "auto")[seed % 3],
        caching=Caching(is_on=True, host_bytes=(3000, 10**6)[seed // 6], min_reused_chunk=8),
    )
    calls = count_calls(monkeypatch, KvPool, "fork", "splice", "restore")

    def check():
        for cache, engine in ((rig.parts.target, rig.engine), (rig.parts.draft, None)):
            pool, memory = cache.pool, cache.pool.model.memory
            assert memory.used == pool.model.cells - pool.empty_cells
            for sequence in audit(cache, engine):
                assert memory.tokens(sequence.id) == sequence.tokens
                assert not sequence.tokens or memory.min_position(sequence.id) == sequence.start

    traffic = Traffic(rig, seed, slots=4)
    traffic.run(1200, check)
    traffic.assert_texts(lambda request: Rig().run(request).ids)
    assert rig.engine.report()[0].pool_used_cells == 0
    assert len(calls) == 3
    assert "paceline_num_preemptions_total 0.0" not in rig.engine.metrics.text()
