"""References, the cache, and downloads from a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from common.errors import SetupError
from common.gguf_header import GgufHeader
from paceline.models.cache import ModelCache
from paceline.models.pull import pull
from paceline.models.reference import Folder, GgufFile, Repository, parse_reference
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import run_paceline

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        names = [{"rfilename": name} for name in self.server.files]
        bodies = {f"/me/model/resolve/{COMMIT}/{n}": data for n, data in self.server.files.items()}
        bodies["/api/models/me/model"] = json.dumps(
            {"id": "me/model", "sha": COMMIT, "siblings": names}
        ).encode()
        body = bodies.get(path, b"")
        self.send_response(200 if path in bodies else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {}, []
        server.pull = lambda reference: run_paceline(
            "pull",
            reference,
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(tmp_path / "hub"),
            PACELINE_CACHE_DIR=str(tmp_path / "cache"),
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def path_from(done):
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.splitlines()[-1])


def test_a_repositorys_gguf_is_downloaded_once(hub, tiny_model):
    names = ["m-BF16.gguf", "m-F16.gguf", "m-q4_k_m.gguf", "mmproj-F16.gguf"]
    names += [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.files = dict.fromkeys(names, tiny_model.read_bytes())
    assert path_from(hub.pull("me/model")).name == "m-q4_k_m.gguf"
    first_shard = path_from(hub.pull("me/model:Q6_K"))
    assert sorted(first_shard.parent.iterdir())[0] == first_shard
    assert len(list(first_shard.parent.iterdir())) == 2
    path = path_from(hub.pull("me/model:f16"))
    assert (path.name, path.read_bytes()) == ("m-F16.gguf", tiny_model.read_bytes())
    hub.asked.clear()
    assert path_from(hub.pull("me/model:F16")) == path
    assert hub.asked == []
    assert "has no Q2_K GGUF; it has: Q6_K/" in hub.pull("me/model:Q2_K").stderr
    assert (
        "me/other: it is no local path, and Hugging Face answered 404"
        in hub.pull("me/other").stderr
    )


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_weights_are_fetched_and_quantized_only_if_they_can_be_converted(
    hub, tmp_path, architecture
):
    write_checkpoint(tmp_path / "source", shards=2, architectures=[architecture])
    hub.files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    done = hub.pull("me/model")
    if architecture == "LlamaForCausalLM":
        assert GgufHeader.read(path_from(done)).get("general.file_type") == 7  # Q8_0
    else:
        assert "a GGUF is needed" in done.stderr
        assert not any(path.endswith(".safetensors") for path in hub.asked)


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
