"""Heads from a stand-in for Hugging Face on loopback."""

import pytest

from paceline.up.on_demand.sizing import is_at_hand
from tests.paceline.models.test_hub import Hub, path_from
from tests.support import heads
from tests.support.settings import settings


@pytest.fixture
def hub(host, tmp_path):
    return Hub(host, tmp_path)


@pytest.fixture
def offer(hub, tmp_path):
    def offer(files):
        scratch = tmp_path / "offered"
        hub.offer({name: heads.write(scratch, file).read_bytes() for name, file in files.items()})

    return offer


def drafters(done):
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("Drafters"))
    return line


def fetched(host):
    return {each.path.rpartition("/")[2] for each in host.requests if each.path.endswith(".gguf")}


def test_a_pull_brings_the_first_head_that_fits_and_later_starts_need_no_network(hub, host, offer):
    offer(
        {
            "m-Q4_K_M.gguf": heads.mellum(),
            "m-Q8_0.gguf": heads.qwen35(),
            "mtp-m-Q8_0.gguf": heads.gemma4_assistant(),
            "dflash-m-BF16.gguf": heads.dflash2(),
            "dflash-m-Q8_0.gguf": heads.dflash(),
            "eagle3-m-Q8_0.gguf": heads.eagle3(),
        }
    )
    assert path_from(hub.pull("me/model:Q8_0")).name == "m-Q8_0.gguf"
    assert fetched(host) == {"m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf"}
    host.requests.clear()
    done = hub.run("plan", "-hf", "me/model:Q8_0", "-c", "512")
    assert drafters(done).endswith("lookup, recall, dflash (dflash-m-Q8_0.gguf)")
    assert host.requests == []
    fixed = "--spec-type", "draft-eagle3", "--speculate", "3"
    done = hub.run("plan", "-hf", "me/model:Q8_0", "-c", "512", *fixed)
    assert drafters(done) == "Drafters: eagle3 (eagle3-m-Q8_0.gguf)"
    host.requests.clear()
    assert "target's file" in drafters(hub.run("plan", "-hf", "me/model", "-c", "512"))
    assert fetched(host) == {"m-Q4_K_M.gguf"}


def test_a_draft_repository_gives_its_head_in_place_of_its_model(hub, host, offer, tmp_path):
    target = heads.write(tmp_path / "local.gguf", heads.llama())
    offer({"m-Q8_0.gguf": heads.llama(), "eagle3-m-F16.gguf": heads.eagle3()})
    given = settings(f"-m {target} -hfd me/model")
    assert not is_at_hand(given, tmp_path / "cache")
    assert "eagle3" in drafters(hub.run("plan", "-m", target, "-hfd", "me/model", "-c", "512"))
    assert fetched(host) == {"eagle3-m-F16.gguf"}
    assert is_at_hand(given, tmp_path / "cache")
