"""Which weights a file holds, whether they are damaged, and that a failed load frees them."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import gguf
import psutil
import pytest

from common.errors import DamagedModelError, SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.samples import SampledModel
from common.protocol.messages import Declined, Job
from paceline.pair.recording import Recorder
from tests.support.architectures import WITH_EXPERTS, write_gguf
from tests.support.checkpoints import model_config
from tests.support.damage import spoil, spoil_embedding
from tests.support.scripted import BYTES, Driver, FakeClock, job
from tests.support.shards import split_gguf
from tests.worker.backend.test_tuning import write_adapter
from worker.backend.llama.quantize import quantize
from worker.config import Caching, Placement, WorkerConfig
from worker.costs.curve import CostCurve
from worker.engine.assembly import build_engine
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.model_files import ModelFiles
from worker.startup import load_checked


@pytest.fixture
def copy(tiny_model, tmp_path):
    return Path(shutil.copy(tiny_model, tmp_path / "copy.gguf"))


def hashes(path, **options):
    weights = ModelFiles(model_config(path, **options)).weights
    return weights.model_hash, weights.exact_hash


def is_loaded(path):
    return str(path) in {each.path for each in psutil.Process().memory_maps()}


def test_copies_and_shards_are_the_same_weights(tiny_model, copy, tmp_path):
    split_gguf(tiny_model, tmp_path, 3)
    assert hashes(tiny_model) == hashes(copy) == hashes(next(tmp_path.glob("*00001-of*")))


@pytest.mark.parametrize("quant", ["F16", "BF16", "Q8_0", "Q4_K_M", "IQ4_XS"])
def test_a_quantization_is_the_same_model_and_its_damage_is_found(tiny_model, tmp_path, quant):
    quantize(tiny_model, path := tmp_path / "q.gguf", quant)
    (model, exact), (original_model, original_exact) = hashes(path), hashes(tiny_model)
    assert (model, exact != original_exact) == (original_model, True)
    assert SampledModel(path).label == f"q.gguf (checkpoint {quant})"
    assert SampledModel(path).damaged_tensor() is None
    for name in ("blk.1.ffn_down.weight", "token_embd.weight"):
        assert SampledModel(spoil(path, name)).damaged_tensor() == name


def test_a_fine_tune_is_another_model(tiny_model, copy):
    (norm,) = [t for t in gguf.GGUFReader(copy, "r+").tensors if t.name == "output_norm.weight"]
    norm.data[5] += 0.001
    assert hashes(copy)[0] != hashes(tiny_model)[0]


def test_an_adapter_and_its_scale_make_another_model(tiny_model, tmp_path):
    write_adapter(adapter := tmp_path / "adapter.gguf")
    scaled = [hashes(tiny_model, adapters=((adapter, scale),))[0] for scale in (0.0, 0.5, 1.0)]
    assert (scaled[0], len(set(scaled))) == (hashes(tiny_model)[0], 3)


@pytest.mark.parametrize("kind", WITH_EXPERTS)
def test_every_healthy_architecture_passes_the_check(tiny_model, tmp_path, kind):
    write_gguf(path := tmp_path / "model.gguf", kind, tiny_model)
    model = load_checked(model_config(path))
    assert is_loaded(path)
    model.close()
    assert not is_loaded(path)


@pytest.mark.parametrize("repacks", [True, False])
def test_damage_between_the_samples_is_found_in_the_output(tiny_model, tmp_path, repacks):
    quantize(tiny_model, path := tmp_path / "q.gguf", "Q8_0")
    spoil(path, "blk.0.ffn_down.weight", size=128)
    with pytest.raises(DamagedModelError, match="not finite"):
        load_checked(model_config(path, placement=Placement(repacks=repacks)))
    assert not is_loaded(path)


@pytest.mark.parametrize("flash_attention", ["on", "off"])
def test_damage_that_one_token_meets_fails_no_other_request(copy, flash_attention):
    def replies(*jobs):
        with closing(load_checked(model_config(copy, flash_attention=flash_attention))) as model:
            pool = KvPool(model, CostCurve({1: 0.001, 8: 0.002}, model.max_batch_size), FakeClock())
            parts = EngineParts(target=PrefixCache(pool), vocabulary=BYTES, slot_count=4)
            driver = Driver(build_engine(parts))
            driver.run(*jobs)
            return driver.results

    good = [job(name, name.encode() * 70, max_tokens=4, ignore_eos=True) for name in "ab"]
    expected = replies(*good)
    (table,) = [t for t in gguf.GGUFReader(copy, "r+").tensors if t.name == "token_embd.weight"]
    table.data[ord("!"), 1] = float("nan")
    results = replies(good[0], job("bad", b"x!x"), good[1])
    assert isinstance(results["bad"].ending, Declined)
    assert [results[name].ids for name in "ab"] == [expected[name].ids for name in "ab"]


def test_a_model_whose_context_cannot_be_made_is_freed(copy):
    with pytest.raises(SetupError, match="needs a token in the batch"):
        load_checked(model_config(copy, batch_size=2))
    assert not is_loaded(copy)


def test_a_ranking_that_fails_frees_the_target(copy, tmp_path):
    config = WorkerConfig(
        model_name="tiny",
        target=model_config(copy, threads=1, batch_size=8),
        draft=None,
        drafting=None,
        caching=Caching(),
        costs_folder=tmp_path,
    )
    with pytest.raises(SetupError, match="wrote no reply"):
        Recorder(config, [Job(id="0", prompt=[5] * 40, max_tokens=1)], 10)
    assert not is_loaded(copy)


def test_a_touch_is_no_change_but_a_copy_of_the_same_size_is(copy):
    files = ModelFiles(model_config(copy))
    os.utime(copy, (1, 1))
    assert files.change() is None
    copy.write_bytes(copy.read_bytes()[:-4096] + bytes(4096))
    assert files.change() == "copy.gguf was overwritten or truncated while in use"


def test_a_damaged_control_token_of_the_template_is_found_at_start_up(copy):
    header = GgufHeader.read(copy)
    token = header.get("tokenizer.ggml.tokens").index("<start_of_turn>")
    spoil_embedding(copy, token)
    with pytest.raises(DamagedModelError, match="not finite"):
        load_checked(model_config(copy))


def test_a_trained_models_control_tokens_pass_the_check(small_model):
    with closing(load_checked(model_config(small_model, threads=1))) as model:
        assert model.memory.min_position(0) == -1


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q4_K_M"])
def test_only_the_embeddings_that_were_loaded_count(tiny_model, tmp_path, quant):
    quantize(tiny_model, path := tmp_path / "q.gguf", quant)
    healthy = ModelFiles(model_config(path))
    healthy.check_embeddings(set(range(100_000)))
    sick = ModelFiles(model_config(spoil_embedding(path, 70)))
    healthy.check_embeddings({70})
    Path(shutil.copy(tiny_model, tmp_path / "new.gguf")).replace(path)
    sick.check_embeddings({69, 71})
    with pytest.raises(DamagedModelError, match=r"^q\.gguf is damaged: token_embd"):
        sick.check_embeddings({69, 70})
