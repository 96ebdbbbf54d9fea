"""Downloads from a stand-in for Hugging Face on loopback."""

import hashlib
import json
from pathlib import Path

import pytest

from common.model_file.gguf_header import GgufHeader
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import run_paceline

COMMIT = "a" * 40


class Hub:
    def __init__(self, host, folder):
        self._host, self._folder = host, folder
        host.headers["X-Repo-Commit"] = COMMIT

    def offer(self, files):
        info = {"id": "me/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        self._host.files = {f"/me/model/resolve/{COMMIT}/{n}": data for n, data in files.items()}
        self._host.files["/api/models/me/model"] = json.dumps(info).encode()

    def run(self, *words, **variables):
        places = {
            "HF_HOME": self._folder / "hub",
            "HF_HUB_CACHE": self._folder / "hub/hub",
            "PACELINE_CACHE_DIR": self._folder / "cache",
        }
        variables = (
            {"HF_TOKEN": ""} | variables | {name: str(path) for name, path in places.items()}
        )
        return run_paceline(*words, HF_ENDPOINT=self._host.url, **variables)

    def pull(self, *words, **variables):
        return self.run("pull", *words, **variables)


@pytest.fixture
def hub(host, tmp_path):
    return Hub(host, tmp_path)


def path_from(done):
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.splitlines()[-1])


def test_a_repositorys_gguf_is_downloaded_once(hub, host, tiny_model):
    names = ["m-BF16.gguf", "m-F16.gguf", "m-q4_k_m.gguf", "mmproj-F16.gguf"]
    names += [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.offer(dict.fromkeys(names, tiny_model.read_bytes()))
    assert path_from(hub.pull("me/model")).name == "m-q4_k_m.gguf"
    first_shard = path_from(hub.pull("me/model:Q6_K"))
    assert sorted(first_shard.parent.iterdir())[0] == first_shard
    assert len(list(first_shard.parent.iterdir())) == 2
    path = path_from(hub.pull("me/model:f16"))
    assert (path.name, path.read_bytes()) == ("m-F16.gguf", tiny_model.read_bytes())
    host.requests.clear()
    assert path_from(hub.pull("me/model:F16")) == path
    assert host.requests == []
    assert "has no Q2_K GGUF; it has: Q6_K/" in hub.pull("me/model:Q2_K").stderr
    assert (
        "me/other: it is no local path, and Hugging Face answered 404"
        in hub.pull("me/other").stderr
    )


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "NextYearsModel"])
def test_weights_are_fetched_and_quantized_only_if_they_can_be_converted(
    hub, host, tmp_path, architecture
):
    write_checkpoint(tmp_path / "source", shards=2, architectures=[architecture])
    hub.offer({file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()})
    done = hub.pull("me/model")
    if architecture == "LlamaForCausalLM":
        assert GgufHeader.read(path_from(done)).get("general.file_type") == 7  # Q8_0
    else:
        assert "llama.cpp's converter" in done.stderr.splitlines()[-1]
        assert not any(each.path.endswith(".safetensors") for each in host.requests)


def test_a_gated_repository_takes_a_token_by_flag_or_variable(hub, host, weights):
    hub.offer({"m-Q8_0.gguf": weights, "m-F16.gguf": weights + bytes(32)})
    host.authorization = "Bearer hf_secret"
    assert "answered 401; check the name, or if it is gated" in hub.pull("me/model").stderr
    assert "hf_wrong" not in hub.pull("me/model", "-hft", "hf_wrong").stderr
    assert path_from(hub.pull("me/model", "-hft", "hf_secret")).read_bytes() == weights
    assert (
        path_from(hub.pull("hf://me/model/m-F16.gguf", HF_TOKEN="hf_secret")).name == "m-F16.gguf"
    )


def test_the_token_does_not_follow_weights_to_their_store(hub, host, start_host, weights):
    hub.offer({"m.gguf": weights})
    store, path = start_host(), f"/me/model/resolve/{COMMIT}/m.gguf"
    store.files["/blob"], store.cut_after = weights, len(weights) // 3
    host.redirects[path] = f"{store.url.replace('127.0.0.1', 'localhost')}/blob"
    digest = hashlib.sha256(weights).hexdigest()
    host.headers |= {"X-Linked-ETag": f'"{digest}"', "X-Linked-Size": len(weights)}
    assert path_from(hub.pull("me/model", "-hft", "hf_secret")).read_bytes() == weights
    assert {each.authorization for each in store.requests} == {None}
    assert max(each.start for each in store.requests) > 0


def test_weights_that_are_not_those_announced_are_refused(hub, host, weights, tmp_path):
    hub.offer({"m.gguf": weights})
    host.headers["X-Linked-ETag"] = f'"{"0" * 64}"'
    assert "the download is damaged" in hub.pull("me/model").stderr
    assert not list(tmp_path.rglob("*.gguf"))


def test_rm_frees_a_file_in_the_hubs_cache_once_no_entry_has_it(hub, weights):
    hub.offer({"m-Q8_0.gguf": weights})
    blob = path_from(hub.pull("me/model")).resolve()
    assert path_from(hub.pull("me/model:Q8_0")).resolve() == blob
    assert hub.run("rm", "me/model").returncode == 0
    assert blob.exists()
    assert hub.run("rm", "me/model:q8_0").returncode == 0
    assert not blob.exists()
    assert path_from(hub.pull("me/model")).read_bytes() == weights
