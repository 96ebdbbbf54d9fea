"""Models from a real registry on loopback, and from a local Ollama's store."""

import base64
import hashlib
import json
import signal

import httpx2
import pytest

from common.errors import SetupError
from common.model_file import vocabulary
from paceline.bench.processes import free_port
from paceline.models.ollama import all_stored
from paceline.models.pull import packaged_template
from paceline.models.reference import parse_reference
from tests.support.processes import Process, find_program
from tests.support.shards import split_gguf

OCI = "application/vnd.oci.image.manifest.v1+json"
DOCKER = "application/vnd.docker.distribution.manifest.v2+json"
INDEX = "application/vnd.oci.image.index.v1+json"
OLLAMA = "application/vnd.ollama.image"
ACCOUNT = (
    "me:$2b$04$mHpEzf7/oorouUWcOMyasungNbbz.YJvZYPE4Wa9Eti38pyGQXgQm"  # the password is "secret"
)


def described(data, kind, title=None):
    layer = {"mediaType": kind, "size": len(data)}
    layer["digest"] = f"sha256:{hashlib.sha256(data).hexdigest()}"
    return layer | ({"annotations": {"org.opencontainers.image.title": title}} if title else {})


def manifest(kind, layers):
    config = (
        "application/vnd.docker.container.image.v1+json"
        if kind == DOCKER
        else "application/vnd.oci.empty.v1+json"
    )
    fields = {"schemaVersion": 2, "mediaType": kind, "config": described(b"{}", config)}
    return json.dumps(fields | {"layers": [described(*layer) for layer in layers]}).encode()


def ollama_layers(weights):
    return [(b"{{ .Prompt }}", f"{OLLAMA}.template"), (weights, f"{OLLAMA}.model")]


class Registry(Process):
    stop_signal = signal.SIGKILL

    def __init__(self, folder, *, is_private=False):
        self.host, self.storage = f"127.0.0.1:{free_port()}", folder / "storage"
        config = {"version": "0.1", "http": {"addr": self.host}}
        config["storage"] = {"filesystem": {"rootdirectory": str(self.storage)}}
        if is_private:
            (folder / "accounts").write_text(ACCOUNT)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "accounts")}}
        (folder / "registry.yml").write_text(json.dumps(config))
        super().__init__(
            "serve", folder / "registry.yml", program=[find_program("docker-registry")]
        )
        self.wait_for_line("listening on")
        self._http = httpx2.Client(base_url=f"http://{self.host}/v2", auth=("me", "secret"))

    def push(self, name, tag, kind, layers):
        for data, *_ in [(b"{}",), *layers]:
            place = httpx2.URL(self._http.post(f"/{name}/blobs/uploads/").headers["Location"])
            place = place.copy_add_param("digest", described(data, "")["digest"])
            self._http.put(place, content=data).raise_for_status()
        return self.tag(name, tag, kind, manifest(kind, layers))

    def tag(self, name, tag, kind, data):
        headers = {"Content-Type": kind}
        self._http.put(f"/{name}/manifests/{tag}", content=data, headers=headers).raise_for_status()
        return described(data, kind)


@pytest.fixture
def registry(tmp_path, cleanup):
    server = Registry(tmp_path)
    cleanup.callback(server.close)
    return server


@pytest.mark.parametrize(
    ("kind", "title"),
    [
        ("application/vnd.oci.image.layer.v1.tar", "../../weights.gguf"),  # as ORAS pushes a file
        ("application/vnd.docker.ai.gguf.v3", None),
    ],
)
def test_an_oci_artifact_is_pulled_by_tag_digest_or_index(
    registry, fetch, weights, tmp_path, kind, title
):
    layers = [(b"MIT", "text/plain", "LICENSE"), (weights, kind, title)]
    pushed = registry.push("team/model", "v1", OCI, layers)
    index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": [pushed]}
    registry.tag("team/model", "latest", INDEX, json.dumps(index).encode())
    references = [
        f"oci://{registry.host}/team/model{v}" for v in (":v1", f"@{pushed['digest']}", "")
    ]
    paths = list(map(fetch, references))
    assert all(path.read_bytes() == weights for path in paths)
    assert sorted(tmp_path.rglob("*.gguf")) == sorted(paths)
    with pytest.raises(SetupError, match=r"team/model:v2: .* answered 404"):
        fetch(f"oci://{registry.host}/team/model:v2")
    registry.process.kill()
    assert list(map(fetch, references)) == paths


def test_an_ollama_manifest_is_pulled(registry, fetch, weights):
    registry.push("library/coder", "32b-q8_0", DOCKER, ollama_layers(weights))
    assert fetch(f"ollama://{registry.host}/coder:32b-q8_0").read_bytes() == weights


def test_a_split_model_is_pulled_whole(registry, fetch, tiny_model, tmp_path):
    shards = split_gguf(tiny_model, tmp_path, 2)
    registry.push("m", "latest", OCI, [(s.read_bytes(), "a/b", s.name) for s in reversed(shards)])
    first = fetch(f"oci://{registry.host}/m")
    assert first.name == shards[0].name
    assert all(first.with_name(s.name).read_bytes() == s.read_bytes() for s in shards)


@pytest.mark.parametrize(
    ("layers", "problem"),
    [
        ([(b"1", "application/vnd.oci.image.layer.v1.tar+gzip")], "no layer that is a plain GGUF"),
        ([(b"1", "a/b", "q4.gguf"), (b"2", "a/b", "q8.gguf")], "not one model: q4.gguf, q8.gguf"),
        ([(b"1", f"{OLLAMA}.model"), (b"2", f"{OLLAMA}.adapter")], "has an adapter"),
    ],
)
def test_an_image_that_is_not_one_model_says_what_it_is(registry, fetch, layers, problem):
    registry.push("m", "latest", OCI, layers)
    with pytest.raises(SetupError, match=problem):
        fetch(f"oci://{registry.host}/m")


def test_a_blob_that_is_corrupt_in_the_registry_is_refused(registry, fetch, weights):
    registry.push("m", "latest", OCI, [(weights, "a/b", "m.gguf")])
    blob = next(registry.storage.rglob(f"{hashlib.sha256(weights).hexdigest()}/data"))
    blob.write_bytes(weights[:-1] + b"?")
    with pytest.raises(SetupError, match="the download is damaged"):
        fetch(f"oci://{registry.host}/m")


def test_a_private_registry_takes_a_password_by_flag_or_from_dockers_file(
    tmp_path, cleanup, fetch, weights
):
    registry = Registry(tmp_path, is_private=True)
    cleanup.callback(registry.close)
    for tag in "ab":
        registry.push("m", tag, OCI, [(weights, "a/b", "m.gguf")])
    for tokens in ({}, {registry.host: "me:wrong"}, {"127.0.0.1:1": "me:secret"}):
        with pytest.raises(SetupError, match=f"401; .* --model-token {registry.host}="):
            fetch(f"oci://{registry.host}/m:a", tokens=tokens)
    assert fetch(f"oci://{registry.host}/m:a", tokens={registry.host: "me:secret"}).exists()
    (tmp_path / "docker").mkdir()
    logins = {registry.host: {"auth": base64.b64encode(b"me:secret").decode()}}
    (tmp_path / "docker/config.json").write_text(json.dumps({"auths": logins}))
    assert fetch(f"oci://{registry.host}/m:b").exists()


@pytest.mark.parametrize("open_paths", [[], ["/v2/m/manifests/latest"]])
def test_a_password_is_exchanged_for_a_token_and_neither_reaches_the_blob_store(
    start_host, fetch, weights, open_paths
):
    front, issuer, store = start_host(), start_host(), start_host()
    front.open_paths = open_paths
    front.authorization = "Bearer ticket"
    front.headers["WWW-Authenticate"] = f'Bearer realm="{issuer.url}/token",service="a,b"'
    front.files["/v2/m/manifests/latest"] = manifest(OCI, [(weights, "a/b", "m.gguf")])
    front.redirects[f"/v2/m/blobs/{described(weights, '')['digest']}"] = f"{store.url}/blob"
    issuer.authorization, issuer.files["/token"] = "Basic bWU6c2VjcmV0", b'{"token": "ticket"}'
    store.files["/blob"], store.cut_after = weights, len(weights) // 2 + 1
    assert fetch(f"oci://{front.host}/m", tokens={front.host: "me:secret"}).read_bytes() == weights
    assert {each.authorization for each in front.requests} == {None, "Bearer ticket"}
    assert [each.authorization for each in store.requests] == [None, None]
    assert issuer.requests[0].query == {"service": "a,b", "scope": "repository:m:pull"}


def test_a_manifest_that_is_not_the_one_named_is_refused(host, fetch, weights):
    digest = f"sha256:{'0' * 64}"
    host.files[f"/v2/m/manifests/{digest}"] = manifest(OCI, [(weights, "a/b", "m.gguf")])
    with pytest.raises(SetupError, match="does not match its digest"):
        fetch(f"oci://{host.host}/m@{digest}")


def test_a_local_ollamas_file_is_used_in_place(fetch, weights, tmp_path, monkeypatch):
    store = tmp_path / "my store"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    tag = store / "manifests/registry.ollama.ai/library/paceline-test/32b-Q8_0"
    blob = store / f"blobs/sha256-{hashlib.sha256(weights).hexdigest()}"
    for path, data in ((tag, manifest(DOCKER, ollama_layers(weights))), (blob, weights)):
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
    assert fetch("ollama://Paceline-Test:32b-q8_0", is_offline=True) == blob
    reference = "ollama://registry.ollama.ai/library/paceline-test:32b-Q8_0"
    assert (reference, blob) in all_stored()
    blob.write_bytes(weights[:-1])
    with pytest.raises(SetupError, match="is not cached"):
        fetch("ollama://paceline-test:32b-q8_0", is_offline=True)


def ollama_list(weights):
    """Returns a list with a child for each of Ollama's runners, and the blobs by digest."""
    children = {
        "mlx": manifest(DOCKER, [(b"tensor", f"{OLLAMA}.tensor")]),
        "ggml": manifest(DOCKER, ollama_layers(b"for Ollama's own engine")),
        "llamacpp": manifest(DOCKER, ollama_layers(weights)),
    }
    listed = [described(data, DOCKER) | {"runner": runner} for runner, data in children.items()]
    index = {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": listed}
    blobs = {described(data, "")["digest"]: data for data in (*children.values(), weights)}
    return json.dumps(index).encode(), blobs


def offer(host, data, blobs):
    host.files = {f"/v2/library/m/blobs/{digest}": blob for digest, blob in blobs.items()}
    host.files["/v2/library/m/manifests/latest"] = data
    return f"ollama://{host.url.removeprefix('http://')}/m"


def test_llama_cpps_child_is_taken_from_ollamas_list(host, fetch, weights):
    assert fetch(offer(host, *ollama_list(weights))).read_bytes() == weights


def test_ollamas_newer_store_is_searched_first(fetch, weights, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    index, blobs = ollama_list(weights)
    blobs[described(b"stale", "")["digest"]] = b"stale"
    files = {f"blobs/{digest.replace(':', '-')}": data for digest, data in blobs.items()}
    files["manifests-v2/ollama.com/library/paceline-test/latest"] = index
    files["manifests/registry.ollama.ai/library/paceline-test/latest"] = manifest(
        DOCKER, ollama_layers(b"stale")
    )
    files["manifests-v2/ollama.com/library/paceline-test/mlx"] = next(iter(blobs.values()))
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    path = fetch("ollama://paceline-test", is_offline=True)
    assert path.read_bytes() == weights
    found = [each for each in all_stored() if "paceline-test" in each[0]]
    assert found == [("ollama://registry.ollama.ai/library/paceline-test:latest", path)]
    with pytest.raises(SetupError, match="is not cached"):  # the registry may have a GGUF of it
        fetch("ollama://paceline-test:mlx", is_offline=True)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b"llama", b"ollam", "has the architecture ollam"),
        (b"blk.0.attn_q", b"v.blk.0.attn", "has its vision or audio encoder"),
    ],
)
def test_a_file_for_ollamas_own_engine_is_refused_from_its_header(
    host, fetch, weights, tmp_path, old, new, problem
):
    vocabulary.log_callback(4, b"an error of an earlier call", None)
    data = weights.replace(old, new, 1)
    blobs = {described(data, "")["digest"]: data}
    with pytest.raises(SetupError, match=f"{problem}.*from Hugging Face"):
        fetch(offer(host, manifest(DOCKER, ollama_layers(data)), blobs))
    assert sum("/blobs/" in each.path for each in host.requests) == 1
    assert not list(tmp_path.rglob("model.gguf*"))


def test_an_index_gives_its_gguf_child_with_its_template_and_no_draft_head(
    registry, fetch, weights
):
    kind = "application/vnd.docker.ai"
    layers = [(b"head", f"{kind}.gguf.v3", "mtp-m.gguf"), (weights, f"{kind}.gguf.v3", "m.gguf")]
    layers.append((b"{{ messages }}", f"{kind}.chat.template.jinja"))
    children = [
        registry.push("m", "vllm", OCI, [(b"tensors", f"{kind}.safetensors")]),
        registry.push("m", "gguf", OCI, layers),
    ]
    index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": children}
    registry.tag("m", "latest", INDEX, json.dumps(index).encode())
    reference = f"oci://{registry.host}/m"
    path = fetch(reference)
    assert path.read_bytes() == weights
    assert packaged_template(parse_reference(reference), path).read_text() == "{{ messages }}"
    assert packaged_template(parse_reference(str(path)), path) is None
