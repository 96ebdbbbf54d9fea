"""`paceline pair` and `-md auto`. No test here depends on how long a real pass takes."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from common.model_file.gguf_header import GgufHeader
from paceline.models.cache import ModelCache
from paceline.models.reference import parse_reference
from paceline.pair import candidates
from paceline.pair.auto_draft import with_best_draft
from paceline.pair.ranking import LOOKUP, Trial, winner
from paceline.pair.stopwatch import Stopwatch
from paceline.settings.build_worker_config import worker_config
from tests.conftest import SMALL
from tests.support import heads
from tests.support.architectures import write_gguf
from tests.support.processes import Server, run_paceline
from tests.support.requests import Stream, chat
from tests.support.settings import settings


def test_pair_measures_each_candidate_on_the_users_prompts(
    medium_model, small_model, tiny_model, tmp_path
):
    noise = write_gguf(tmp_path / "random weights.gguf", "grouped-query", small_model)
    (tmp_path / "w.jsonl").write_text(
        '{"prompt": "Why is the sky blue?"}\n{"prompt": "Count to ten."}'
    )
    flags = ("--workload", tmp_path / "w.jsonl", "--max-tokens", "24", "--json", "-c", "1024")
    done = run_paceline(
        "pair", "-m", medium_model, small_model, *flags, noise, tiny_model, "-t", "1"
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    trials = {trial["name"]: trial for trial in result["trials"]}
    assert trials[str(small_model)]["agreement"] > 0.5
    assert trials[str(noise)]["agreement"] < 0.1
    assert trials[str(small_model)]["memory_bytes"] > small_model.stat().st_size
    assert "its vocabulary differs" in trials[str(tiny_model)]["problem"]
    assert result["winner"] in (LOOKUP, str(small_model))
    draft = "none" if result["winner"] == LOOKUP else result["winner"]
    words = ["paceline", "up", "-m", str(medium_model), "-t", "1", "-c", "1024", "-md", draft]
    assert shlex.split(result["command"]) == words


def test_a_draft_model_must_fit_and_clearly_beat_lookup():
    lookup, full = Trial(LOOKUP, 1.2), Trial("large", 2.0, problem="it does not fit")
    assert winner([full, Trial("small", 1.4), lookup])[0].name == "small"
    assert winner([full, Trial("small", 1.22), lookup])[0] is lookup
    assert winner([full, lookup]) == (lookup, "no draft model can be used (large: it does not fit)")


@pytest.mark.parametrize(
    ("family", "name", "gib", "drafts"),
    [
        ("qwen2", "Qwen2.5 Coder 32B Instruct", 19, ["Qwen2.5-Coder-0.5B"]),
        ("qwen2", "Qwen2.5 14B Instruct", 9, ["Qwen2.5-0.5B"]),
        ("llama-bpe", "Meta Llama 3.1 8B", 8, ["Llama-3.2-1B"]),
        ("llama-bpe", "Llama 3.2 3B", 2, []),
        ("smollm", "SmolLM2 1.7B", 1.7, ["135M", "360M"]),
    ],
)
def test_a_family_has_its_known_drafts_if_they_are_small_enough(
    tiny_model, family, name, gib, drafts
):
    header = GgufHeader.read(tiny_model).with_value("tokenizer.ggml.pre", family)
    known = candidates.known_for(header.with_value("general.name", name), 0.4 * gib * 2**30)
    assert all(part in parse_reference(each).id for part, each in zip(drafts, known, strict=True))


def test_a_known_draft_that_cannot_be_fetched_is_listed_with_its_problem(medium_model, tmp_path):
    (only,) = candidates.found(medium_model, tmp_path, settings("--offline"))
    assert only.reference == f"{SMALL}:Q8_0"
    assert "--offline" in only.problem


def test_a_host_that_slows_down_or_stalls_does_not_distort_the_costs():
    def watch(seconds_per_token):
        pool = SimpleNamespace(
            open=lambda: None, empty_cells=99, model=SimpleNamespace(max_batch_size=8)
        )
        stopwatch = Stopwatch(pool, [1, 2, 8, 16], [])
        stopwatch._time = lambda batch_size: batch_size * seconds_per_token * slowness
        return stopwatch

    target, draft = watch(1.0), watch(0.1)
    for slowness in (1.0, 1.0, 1.5, 1.5, 1.5, 1.5, 100.0):
        pace = target.run_round()
        if slowness == 1.5:
            draft.run_round(pace)
    one = (2 * 1.0 + 4 * 1.5 + 3.0) / 7
    assert target.costs(target.pace) == pytest.approx({n: n * one for n in (1, 2, 8, 16)})
    assert draft.costs(target.pace) == pytest.approx({n: n * one / 10 for n in (1, 2, 8, 16)})


def test_the_slow_first_pass_of_a_round_does_not_count():
    pool = SimpleNamespace(
        open=lambda: None, empty_cells=99, model=SimpleNamespace(max_batch_size=8)
    )
    watch, seconds = Stopwatch(pool, [1, 2], []), iter([1.5, 1.0, 1.25])
    watch._time = lambda batch_size: next(seconds)
    assert watch.costs(watch.run_round()) == pytest.approx({1: 1.0, 2: 1.25})


@pytest.fixture(autouse=True)
def _hide_the_users_ollama(monkeypatch):
    monkeypatch.setattr(candidates, "all_stored", list)


@pytest.fixture
def auto(tiny_model, tmp_path, monkeypatch, caplog):
    """A target, with a cached model that is a tenth of its size and always agrees with it."""
    target = shutil.copy(tiny_model, tmp_path / "target.gguf")
    with target.open("ab") as file:
        file.write(bytes(9 * tiny_model.stat().st_size))
    ModelCache(tmp_path).get("me/twin:F32", lambda scratch: shutil.copy(tiny_model, scratch / "a"))
    caplog.set_level("INFO")

    def choose(target_costs, draft_costs, workers=1, **how):
        def seconds(watch, batch_size):
            costs = target_costs if "target.gguf" in watch._pool.model.setup else draft_costs
            return float(np.interp(batch_size, list(costs), list(costs.values())))

        monkeypatch.setattr(Stopwatch, "_time", seconds)
        given = settings(f"-m {target} -md auto -t 1")
        return with_best_draft(
            worker_config(given, tmp_path), [given] * workers, tmp_path, **how
        ).draft

    return choose


def test_auto_takes_a_draft_that_helps_and_caches_it_while_it_fits(auto, caplog, monkeypatch):
    draft = auto({1: 0.1, 512: 0.7}, {1: 0.001, 512: 0.03})
    assert "me-twin" in str(draft.path)
    assert re.search(r"-md auto takes me/twin:F32: it should decode \d+\.\d\dx", caplog.text)
    assert auto(None, None) == draft
    monkeypatch.setattr("paceline.memory_report.free_memory", lambda _: {"CPU": 2**30})
    assert auto(None, None, workers=2) == draft
    assert auto(None, None, workers=3) is None
    assert "me/twin:F32: it does not fit in the free memory" in caplog.text


def test_auto_takes_no_draft_where_larger_batches_are_expensive(auto, caplog):
    assert auto(None, None, unmeasured="smallest")
    assert "nothing has been measured yet, and it is the smallest" in caplog.text
    assert auto({1: 0.1, 512: 51.2}, {1: 0.05, 512: 25.6}) is None
    assert "-md auto takes lookup alone" in caplog.text


def test_up_with_nothing_to_choose_from_says_so_and_serves(tiny_model, tmp_path, cleanup):
    server = Server(
        "up", "-m", tiny_model, "-md", "auto", "--workers", "2", "--cache-dir", tmp_path
    )
    cleanup.callback(server.close)
    assert server.output.count("-md auto takes lookup alone: no smaller model") == 1
    assert Stream(server, chat(max_tokens=5, ignore_eos=True)).finish().finish_reason == "length"


def pair_trials(tmp_path, *words):
    (tmp_path / "w.jsonl").write_text('{"prompt": "a b c"}\n{"prompt": "d c b a"}')
    flags = "--workload", tmp_path / "w.jsonl", "--max-tokens", "32", "--temp", "1", "-c", "512"
    done = run_paceline("pair", *words, *flags, "--json", "-t", "1", "--cache-dir", tmp_path)
    assert done.returncode == 0, done.stderr
    return {Path(trial["name"]).stem: trial for trial in json.loads(done.stdout)["trials"]}


def test_pair_judges_heads_beside_a_draft_model(tmp_path):
    files = {"target": heads.qwen35(has_head=True), "twin": heads.qwen35(), "eagle": heads.eagle3()}
    files |= {"block": heads.dspark(), "far": heads.eagle3((1, 2, 9))}
    files |= {"cut": heads.changed(heads.dflash(), tensors={"fc.weight": None})}
    paths = [heads.write(tmp_path / f"{name}.gguf", file) for name, file in files.items()]
    trials = pair_trials(tmp_path, "-m", paths[0], *paths)
    assert trials["twin"]["agreement"] > 0.9
    for name in ("target", "eagle", "block"):
        assert 0.1 < trials[name]["agreement"] < 0.8
        assert min(trials[name][key] for key in ("speedup", "step_seconds", "memory_bytes")) > 0
    assert "it reads layer 9" in trials["far"]["problem"]
    assert "fc.weight" in trials["cut"]["problem"]


def test_pair_finds_the_heads_beside_its_target_and_takes_none_for_a_draft_model(tmp_path):
    target, head = heads.write_pair(tmp_path, "gemma4")[1:]
    trials = pair_trials(tmp_path, "-m", target)
    assert trials.keys() == {head.stem, LOOKUP}
    assert trials[head.stem]["agreement"] > 0.1
