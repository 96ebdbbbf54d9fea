"""A model's own projector is found, wherever the model came from."""

import hashlib
import shutil

import pytest

from paceline.models.projectors import own_projector
from paceline.models.reference import parse_reference
from paceline.settings.model import FetchSettings
from tests.paceline.models.test_hub import Hub, path_from
from tests.paceline.models.test_llama_cpp_converter import convert_with, folder  # noqa: F401
from tests.paceline.models.test_registry import DOCKER, OLLAMA, manifest, ollama_layers
from tests.support import heads, vision
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    return heads.write(tmp_path_factory.mktemp("projector") / "file", vision.gemma3())


@pytest.fixture
def find(fetch, tmp_path):
    def find(text, is_offline=False):
        settings = FetchSettings(hf_token=None, model_tokens=None, offline=is_offline)
        model = fetch(text, is_offline=is_offline)
        return own_projector(parse_reference(text), model, tmp_path / "cache", settings)

    return find


@pytest.mark.parametrize(
    ("others", "projectors", "expected"),
    [
        ([], ["mmproj-F16"], "mmproj-F16"),
        (["Eye-4B-Q8_0", "mtp-Eye"], ["mmproj-model-f16"], "mmproj-model-f16"),
        (["Text-4B-Q8_0"], ["mmproj-F16"], None),
        (["Ear-4B.Q8_0"], ["mmproj-Ear-4B-f16", "Eye-4B.mmproj-f16"], "Eye-4B.mmproj-f16"),
        (["Eye-8B-Q8_0"], ["mmproj-Eye-8B-BF16"], None),
    ],
)
def test_a_local_model_takes_a_projector_beside_it_unless_that_may_be_anothers(
    others, projectors, expected, find, projector, tiny_model, tmp_path
):
    for name in ["Eye-4B-UD-Q4_K_XL", *others]:
        (tmp_path / f"{name}.gguf").symlink_to(tiny_model)
    for name in projectors:
        (tmp_path / f"{name}.gguf").symlink_to(projector)
    found = find(str(tmp_path / "Eye-4B-UD-Q4_K_XL.gguf"))
    assert (found and found.stem) == expected


def test_pull_takes_a_repositorys_projector_for_a_later_start_offline(
    host, weights, projector, tmp_path
):
    hub = Hub(host, tmp_path)
    hub.offer({"m-Q8_0.gguf": weights, "mmproj-F16.gguf": projector.read_bytes()})
    assert path_from(hub.pull("me/model")).name == "m-Q8_0.gguf"
    assert " projector " in hub.run("plan", "-hf", "me/model", "--offline").stdout


def test_pulling_a_projector_brings_no_second_one(host, weights, projector, tmp_path):
    hub = Hub(host, tmp_path)
    projectors = dict.fromkeys(["mmproj-F16.gguf", "mmproj-BF16.gguf"], projector.read_bytes())
    hub.offer({"m-Q8_0.gguf": weights, **projectors})
    assert path_from(hub.pull("hf://me/model/mmproj-F16.gguf")).name == "mmproj-F16.gguf"
    assert not any("BF16" in each.path for each in host.requests)


def test_ollamas_projector_layer_is_pulled_or_used_in_place(
    host, find, weights, projector, tmp_path, monkeypatch
):
    data = projector.read_bytes()
    listing = manifest(DOCKER, [*ollama_layers(weights), (data, f"{OLLAMA}.projector")])
    blobs = {hashlib.sha256(each).hexdigest(): each for each in (weights, data)}
    host.files = {f"/v2/library/eye/blobs/sha256:{name}": each for name, each in blobs.items()}
    host.files["/v2/library/eye/manifests/latest"] = listing
    assert find(f"ollama://{host.url.removeprefix('http://')}/eye").read_bytes() == data

    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))
    files = {f"blobs/sha256-{name}": each for name, each in blobs.items()}
    for name, each in (files | {"manifests/registry.ollama.ai/library/eye/1b": listing}).items():
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / name).write_bytes(each)
    found = find("ollama://eye:1b", is_offline=True)
    assert (found.parent, found.read_bytes()) == (store / "blobs", data)


def test_a_checkpoints_encoder_is_converted_once_and_a_failure_leaves_the_text_model(
    convert_with,  # noqa: F811
    folder,  # noqa: F811
    find,
    projector,
    tiny_model,
    tmp_path,
    caplog,
):
    write_checkpoint(folder, architectures=["OtherForCausalLM"], vision_config={})
    shutil.copy(projector, result := tmp_path / "result")
    script = f"""
source = {str(result)!r} if "--mmproj" in sys.argv else {str(tiny_model)!r}
shutil.copy(source, sys.argv[sys.argv.index("--outfile") + 1])
"""
    convert_with(script)
    result.rename(tmp_path / "away")
    assert find(str(folder)) is None
    assert "model will take no images" in caplog.text
    (tmp_path / "away").rename(result)
    found = find(str(folder))
    assert found.read_bytes() == projector.read_bytes()
    result.unlink()
    assert find(f"{folder}:F16") == found
