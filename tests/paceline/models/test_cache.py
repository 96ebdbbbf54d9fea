"""References, the cache, and the commands that list and remove what is in it."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from common.errors import SetupError
from paceline.models.cache import ModelCache
from paceline.models.pull import pull
from paceline.models.reference import Folder, GgufFile, Repository, parse_reference
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import run_paceline
from tests.support.shards import split_gguf


def test_what_exists_on_disk_comes_before_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "me/model").mkdir(parents=True)
    (tmp_path / "cöder:32b q8.gguf").touch()
    assert parse_reference("~/cöder:32b q8.gguf") == GgufFile(tmp_path / "cöder:32b q8.gguf")
    assert parse_reference("me/model:q4_0") == Folder(tmp_path / "me/model", "Q4_0")
    assert parse_reference("me/other:q4_0") == Repository("me/other", "Q4_0")


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path):
    write_checkpoint(tmp_path / "model")
    reference = parse_reference(str(tmp_path / "model"))
    first = pull(reference, tmp_path)
    made_at = first.stat().st_mtime_ns
    assert pull(reference, tmp_path).stat().st_mtime_ns == made_at
    write_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    assert pull(reference, tmp_path) != first


def test_an_entry_is_made_once_and_never_seen_half_done(tmp_path):
    cache, made = ModelCache(tmp_path), []

    def make(scratch):
        made.append(scratch)
        (scratch / "out").write_text("half")
        if len(made) == 1:
            raise OSError("No space left on device")
        (scratch / "out").write_text("whole")
        return scratch / "out"

    with pytest.raises(SetupError, match="No space left"):
        cache.get("source", make)
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: cache.get("source", make).read_text(), range(4)))
    assert (texts, len(made)) == (["whole"] * 4, 2)


def test_the_cache_reads_format_1_and_leaves_a_newer_one_alone(tmp_path):
    entry = tmp_path / "models/me-model-Q8_0-04124f62"
    entry.mkdir(parents=True)
    (entry / "model.gguf").touch()
    (entry / "manifest.json").write_text(
        '{"format":1,"source":"me/model:Q8_0","file":"model.gguf"}'
    )
    assert ModelCache(tmp_path).get("me/model:Q8_0", make=None) == entry / "model.gguf"
    (entry / "manifest.json").write_text('{"format":2}')
    with pytest.raises(SetupError, match="cache format 2"):
        ModelCache(tmp_path).get("me/model:Q8_0", make=None)


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("hf://me/model:q4_k_m", "me/model:Q4_K_M"),
        ("me/model:latest", "me/model:default"),
        ("ollama://qwen2.5-coder:14b", "ollama://registry.ollama.ai/library/qwen2.5-coder:14b"),
        ("OLLAMA://me/model", "ollama://registry.ollama.ai/me/model:latest"),
        ("ollama://hf.co/me/model:Q8_0", "ollama://hf.co/me/model:Q8_0"),
        ("oci://smollm2:135M", "oci://docker.io/ai/smollm2:135M"),
        ("oci://localhost:5000/a/b/c", "oci://localhost:5000/a/b/c:latest"),
        (f"oci://r.test/m:v1@sha256:{'0' * 64}", f"oci://r.test/m@sha256:{'0' * 64}"),
        (" https://me:secret@Files.test/m.gguf\n", "https://files.test/m.gguf"),
        (
            "https://huggingface.co/a/b/blob/main/m.gguf",
            "https://huggingface.co/a/b/resolve/main/m.gguf",
        ),
    ],
)
def test_each_way_to_write_a_model_has_one_name(text, source):
    assert parse_reference(text).source == source


def test_any_shard_stands_for_the_model_and_a_missing_one_is_named(tiny_model, tmp_path):
    first, second, third = split_gguf(tiny_model, tmp_path, 3)
    assert pull(parse_reference(str(second)), tmp_path) == first
    third.unlink()
    with pytest.raises(SetupError, match="00003-of-00003"):
        pull(parse_reference(str(first)), tmp_path)


def test_models_lists_what_is_cached_and_rm_removes_only_that(host, fetch, weights, tmp_path):
    def run(*words):
        return run_paceline(*words, "--cache-dir", tmp_path / "cache")

    assert "No model is cached" in run("models").stdout
    host.files = {"/a.gguf": weights, "/[b].gguf": weights, "/cut.gguf": weights}
    first, second = fetch(f"{host.url}/a.gguf"), fetch(f"{host.url}/[b].gguf")
    write_checkpoint(tmp_path / "my model")
    converted = fetch(f"{tmp_path}/my model:q4_0")
    host.cut_after, host.ignores_ranges = 1000, True
    with pytest.raises(SetupError):
        fetch(f"{host.url}/cut.gguf")
    listed = run("models").stdout
    assert all(str(path) in listed for path in (first, second, converted))
    assert "/[b].gguf" in listed
    assert re.search(r"cut.gguf .*\(unfinished\)", listed)

    assert (
        "/c.gguf is not in the cache"
        in run("rm", f"{host.url}/a.gguf", f"{host.url}/c.gguf").stderr
    )
    assert "is not in the cache" in run("rm", second).stderr
    assert first.exists()
    gone = (f"{host.url}/a.gguf", f"{host.url}/cut.gguf", f"{tmp_path}/my model:Q4_0")
    assert run("rm", *gone).returncode == 0
    assert [entry.path for entry in ModelCache(tmp_path / "cache").entries()] == [second]
    assert (tmp_path / "my model/model.safetensors").exists()
