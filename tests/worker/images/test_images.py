"""Images in the engine, on llama.cpp and libmtmd, for each way in which an image enters a model."""

import random
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from common.protocol.images import with_stand_ins
from common.protocol.messages import Finished, Tokens
from common.protocol.prefixes import prefix_hashes
from tests.support import heads
from tests.support.rpc import connected, rpc_servers
from tests.support.scripted import FakeClock, ScriptedModel, sure_of
from tests.support.vision import KINDS, VisionFiles, gemma3, image, qwen3vl
from tests.worker.images.rig import Reference, Rig, asking, text
from tests.worker.kv.traffic import audit, count_calls
from worker.backend.time_slices import TimeSliced
from worker.engine import image_prefill
from worker.kv.pool import KvPool

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def start(files_of, cleanup):
    return lambda kind="tiled", **options: Rig(files_of(kind), cleanup, **options)


@pytest.fixture
def reference_of(files_of, cleanup):
    return lambda kind="tiled": Reference(files_of(kind), cleanup)


@pytest.fixture
def short_slices(monkeypatch):
    """Parks an encoding at every chance."""
    monkeypatch.setattr(image_prefill, "_SLICE_SECONDS", 0.0)


@every_kind
def test_a_reply_is_that_of_libmtmds_own_helper(kind, start, reference_of):
    """A batch of 24 takes a tile of 16 cells whole, and cuts M-RoPE's of 60 into three."""
    images = image(1, 5, 96, 40), image(2, 12, 32, 64), image(2, 12, 32, 64)
    request = asking("a", text(20), *images)
    rig = start(kind, batch=24)
    reference_of(kind).check(request, rig.run(request))
    assert rig.count("prompt_tokens") == max(each.length for each in rig.parts.target.cached) - 5


def run_traffic(rig, reference, actions):
    """Checks the replies of seeded requests, which share prefixes and images, in a small pool."""
    draw, requests = random.Random(0), []
    pictures = [[image(0, 9, 64, 32)], [image(1, 9, 64, 32)], [image(2, 9, 40, 96)], []]
    for _ in range(actions):
        running = [each for each in requests if not rig.results[each.id].ending]
        if len(running) < 4 and draw.random() < 0.1:
            prompt = text(9, draw.choice([40, 41])) + text(draw.randint(1, 30), draw.choice([5, 6]))
            name, length = str(len(requests)), draw.randint(1, 90)
            requests.append(asking(name, prompt, *draw.choice(pictures), max_tokens=length))
            rig.admit(requests[-1])
        elif running and draw.random() < 0.02:
            rig.cancel(draw.choice(running).id)
        else:
            rig.step()
        audit(rig.parts.target, rig.engine)
    rig.run()
    for request in requests:
        result = rig.results[request.id]
        assert isinstance(result.ending, Finished)
        if result.ids:
            reference.check(request, result)


@every_kind
@pytest.mark.usefixtures("short_slices")
def test_replies_stay_exact_as_requests_share_pause_stop_and_are_evicted(
    kind, start, reference_of, monkeypatch
):
    calls = count_calls(monkeypatch, KvPool, "fork", "restore")
    draft = ScriptedModel(lambda context: sure_of(context[-1], 275), size=275)
    rig = start(kind, cells=256, batch=24, draft=draft)
    run_traffic(rig, reference_of(kind), 400)
    assert calls.keys() == {"fork", "restore"}
    assert rig.count("num_preemptions") > 0
    assert rig.count("spec_decode_num_accepted_tokens", drafter="draft_model") > 0


@pytest.mark.parametrize(
    ("pair", "kind", "projector"),
    [
        ("mtp-hybrid", "mtp", qwen3vl),
        ("eagle3-hybrid", "eagle3", qwen3vl),
        ("dflash-hybrid", "dflash", qwen3vl),
        ("gemma4", "gemma4", gemma3),
    ],
)
def test_a_trained_head_drafts_after_images(pair, kind, projector, tmp_path, cleanup):
    _, target, head = heads.write_pair(tmp_path, pair)
    files = VisionFiles(target, heads.write(tmp_path / "mmproj.gguf", projector()))
    rig = Rig(files, cleanup, cells=256, batch=24, head=(kind, head or target), speculate=3)
    run_traffic(rig, Reference(files, cleanup), 200)
    name = rig.parts.target.pool.model.follower.head.name
    before = rig.count("spec_decode_num_accepted_tokens", drafter=name)
    rig.run(asking("last", text(20), image(5, 10), max_tokens=60))
    assert rig.count("spec_decode_num_accepted_tokens", drafter=name) > before


@every_kind
def test_two_images_of_one_size_share_no_cell_of_a_tile(kind, start):
    rig = start(kind)
    replies = [rig.run(asking(str(seed), text(20), image(seed, 10))) for seed in (1, 2)]
    tiles = [
        {cell for cell, token in zip(each.cell_ids, each.tokens, strict=True) if token < 0}
        for each in sorted(rig.parts.target.cached, key=lambda each: -each.length)[:2]
    ]
    assert len(tiles[0]) == len(tiles[1]) >= 16
    assert tiles[0].isdisjoint(tiles[1])
    assert replies[0].logprobs != replies[1].logprobs


@every_kind
def test_a_second_question_takes_the_images_cells_from_the_cache(kind, start, reference_of):
    rig = start(kind, encoded_bytes=0)
    rig.run(asking("a", text(30), image(1, 10)))
    encoded = rig.count("image_tiles_encoded")
    second = asking("b", text(10) + text(20, 5), image(1, 10))
    reference_of(kind).check(second, rig.run(second))
    assert rig.count("image_tiles_encoded") == encoded > 0
    assert rig.results["b"].ending.timings.cached >= 10 + 16


def test_an_image_after_other_text_is_encoded_again_only_for_another_key(start, reference_of):
    rig = start()
    rig.run(asking("a", text(20), image(1, 10)))
    moved = asking("b", text(20, 5), image(1, 3))
    reference_of().check(moved, rig.run(moved))
    assert (rig.count("image_tiles_encoded"), rig.count("image_tiles_reused")) == (5, 5)
    assert rig.run(replace(moved, id="c", cache_scope="other")).ending.timings.cached == 0
    for name in "de":
        rig.run(replace(moved, id=name, cache_scope=None))
    assert (rig.count("image_tiles_encoded"), rig.count("image_tiles_reused")) == (20, 5)


def test_choices_of_one_request_encode_their_image_once(start):
    rig, request = start(encoded_bytes=0), asking("a", text(20), image(1, 10))
    rig.run(request, replace(request, id="b"), replace(request, id="c"))
    assert rig.count("image_tiles_encoded") == 5
    assert rig.results["a"].ids == rig.results["c"].ids


@every_kind
def test_a_reply_that_is_taken_over_goes_on_as_it_would_have(kind, start):
    request = asking("a", text(20), image(1, 10, 80, 48), max_tokens=24, temperature=3.0, seed=5)
    whole = start(kind).run(request).ids
    assert start(kind).run(replace(request, written=whole[:9])).ids == whole[9:]


@pytest.mark.usefixtures("short_slices")
def test_other_replies_go_on_during_an_encoding_and_stop_ends_it_inside_a_tile(start, reference_of):
    rig, request = start(), asking("a", text(20), image(1, 10))
    rig.admit(asking("text", text(5), max_tokens=300), request)
    while rig.count("image_tiles_encoded") < 2:
        rig.step()
    assert len(rig.results["text"].ids) > 8  # a tile takes several slices
    while rig.engine.report()[1].kv_cells < 10 + 2 * (2 + 16) + 3:  # up to the third tile
        rig.step()
    rig.step(3)
    rig.cancel("a")
    rig.cancel("text")
    assert rig.engine.is_idle
    assert rig.count("image_tiles_encoded") == 2
    again = replace(request, id="b")
    reference_of().check(again, rig.run(again))
    assert rig.count("image_tiles_encoded") == 5


@every_kind
def test_images_of_any_shape_are_taken(kind, start):
    rig = start(kind)
    for size in (1, 1), (1, 4000), (4000, 1), (3, 2), (17, 700):
        assert len(rig.run(asking(str(size), text(4), image(1, 0, *size), max_tokens=1)).ids) == 1


def test_the_prompts_size_comes_first_and_limits_the_reply(start):
    rig, request = (
        start("non-causal", cells=256),
        asking("a", text(230), image(1, 3), max_tokens=99),
    )
    rig.engine.admit(request)
    assert rig.engine.take_events() == [("a", Tokens([], "", prompt_tokens=230 + 16 + 2))]
    rig.run()
    assert (len(rig.results["a"].ids), rig.results["a"].ending.reason) == (8, "length")

    longer = replace(request, id="b", prompt=text(250))
    ending = rig.run(longer).ending
    assert ending.code == "context_length_exceeded"
    assert "268 tokens" in ending.message
    assert "holds 256" in ending.message
    rig.engine.admit(replace(longer, id="c", counts_only=True))
    events = [event for _, event in rig.engine.take_events()]
    assert events == [Tokens([], "", prompt_tokens=268), Finished("length")]


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"data": b"no picture"}, "invalid_image", "cannot be decoded"),
        ({"width": 65}, "invalid_image", "65x64 pixels"),
        ({"height": 0}, "invalid_image", "no pixels"),
        ({"at": 20}, "worker_error", "out of place"),
    ],
)
def test_a_bad_image_fails_only_its_own_request(change, code, cause, start):
    rig = start()
    bad = asking("bad", text(20), replace(image(1, 10), **change))
    rig.run(bad, asking("good", text(20), image(2, 10)))
    assert rig.results["bad"].ending.code == code
    assert cause in rig.results["bad"].ending.message
    assert len(rig.results["good"].ids) == 6


@every_kind
def test_a_worker_publishes_the_prefix_hashes_that_a_gateway_computes(kind, start):
    rig, request = start(kind), asking("a", text(90), image(1, 10), image(2, 30))
    rig.run(request)
    published = rig.engine.cache_summary().hashes
    assert set(prefix_hashes("", with_stand_ins(request.prompt, request.images))) <= published
    assert published.isdisjoint(prefix_hashes("", with_stand_ins(request.prompt, [image(3, 10)])))


def test_images_take_half_of_the_time_beside_a_reply(start):
    """Here a slice of encoding or a tile's pass takes a second, and a step a tenth."""
    rig, clock = start(), FakeClock()
    rig.parts.target.pool.clock = clock
    advance, decode = TimeSliced.advance, rig.target.decode

    def taking(seconds, function):
        def timed(*arguments, **options):
            clock.now += seconds
            return function(*arguments, **options)

        return timed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TimeSliced, "advance", taking(1, lambda self, _: advance(self, 60)))
        patch.setattr(rig.projector, "decode", taking(1, rig.projector.decode))
        patch.setattr(rig.target, "decode", taking(0.1, decode))
        rig.admit(asking("text", text(5), max_tokens=300), asking("a", text(20), image(1, 10)))
        while not rig.results["a"].ids:
            rig.step()
    assert 90 <= len(rig.results["text"].ids) <= 110


@pytest.mark.usefixtures("short_slices")
def test_a_projector_runs_on_the_models_gpu_and_stop_leaves_it_usable(files_of, reference_of):
    files, request = files_of("m-rope"), asking("b", text(20), image(1, 10))
    reference = reference_of("m-rope")
    with rpc_servers(1) as servers, connected(servers), ExitStack() as opened:
        rig = Rig(files, opened)
        assert rig.projector.device == "RPC0"
        rig.admit(replace(request, id="a"))
        rig.step(3)
        rig.cancel("a")
        assert rig.count("image_tiles_encoded") == 0
        result = rig.run(request)
    reference.check(request, result)
