"""Models by URL, from servers on loopback that misbehave."""

import hashlib

import pytest

from common.errors import SetupError
from tests.support.processes import Process
from tests.support.shards import split_gguf
from tests.support.waiting import wait_for


@pytest.fixture
def url(host, weights):
    host.files["/m.gguf"] = weights
    return f"{host.url}/m.gguf"


@pytest.fixture
def start_pull(tmp_path, cleanup):
    def start(url):
        process = Process("pull", url, "--cache-dir", tmp_path / "cache")
        cleanup.callback(process.close)
        return process

    return start


@pytest.fixture
def interrupt(host, start_pull, tmp_path):
    """Kills a pull in the middle of its download."""

    def interrupt(url):
        host.may_finish.clear()
        puller = start_pull(url)
        wait_for(lambda: any(part.stat().st_size for part in tmp_path.rglob("*.part")))
        puller.process.kill()
        puller.process.wait()
        host.may_finish.set()
        assert not list(tmp_path.rglob("*.gguf"))

    return interrupt


def with_digest(url, data):
    return f"{url}#sha256={hashlib.sha256(data).hexdigest()}"


def test_a_cached_model_needs_no_network(host, url, fetch, weights):
    with pytest.raises(SetupError, match="--offline"):
        fetch(url, is_offline=True)
    path = fetch(url)
    assert path.read_bytes() == weights
    assert fetch(url) == fetch(url, is_offline=True) == path
    assert len(host.requests) == 1


def test_a_download_that_is_cut_repeatedly_resumes_each_time(host, url, fetch, weights):
    host.cut_after = step = len(weights) // 7
    assert fetch(url).read_bytes() == weights
    assert [each.start for each in host.requests] == list(range(0, len(weights), step))


def test_a_killed_pull_is_resumed_by_the_next(host, url, interrupt, fetch, weights):
    interrupt(url)
    assert fetch(url).read_bytes() == weights
    assert host.requests[-1].start > 0


def test_a_file_that_is_whole_but_unchecked_is_not_fetched_again(
    host, url, interrupt, fetch, weights, tmp_path
):
    interrupt(with_digest(url, weights))
    next(tmp_path.rglob("*.part")).write_bytes(weights)
    assert fetch(with_digest(url, weights)).read_bytes() == weights
    assert [each.start for each in host.requests] == [0, len(weights)]


def test_a_missing_certificate_file_is_named(url, fetch, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(SetupError, match="SSL_CERT_FILE"):
        fetch(url)


def test_a_server_that_ignores_ranges_gives_the_whole_file(host, url, interrupt, fetch, weights):
    host.ignores_ranges = True
    interrupt(url)
    assert fetch(url).read_bytes() == weights


@pytest.mark.parametrize("has_tags", [True, False])
def test_halves_of_two_versions_are_not_joined(host, url, interrupt, fetch, weights, has_tags):
    host.has_tags = has_tags
    host.files["/m.gguf"] = bytes(len(weights))
    interrupt(url)
    host.files["/m.gguf"] = weights
    assert fetch(url).read_bytes() == weights


def test_a_damaged_first_half_is_fetched_again(host, url, interrupt, fetch, weights):
    host.has_tags, host.files["/m.gguf"] = False, bytes(len(weights))
    interrupt(with_digest(url, weights))
    host.files["/m.gguf"] = weights
    assert fetch(with_digest(url, weights)).read_bytes() == weights
    assert [each.start > 0 for each in host.requests] == [False, True, False]


def test_a_download_that_makes_no_progress_fails(host, url, fetch):
    host.cut_after, host.ignores_ranges = 1000, True
    with pytest.raises(SetupError, match=r"cannot fetch m.gguf from 127.0.0.1"):
        fetch(url)


def test_wrong_bytes_are_refused_and_not_kept(host, url, fetch, weights, tmp_path):
    host.files["/m.gguf"] = weights[:-1] + b"?"
    with pytest.raises(SetupError, match=r"the download is damaged: m.gguf has SHA-256"):
        fetch(with_digest(url, weights))
    host.files["/m.gguf"] = b"<html>Please log in</html>"
    with pytest.raises(SetupError, match="gave no model"):
        fetch(url)
    assert {path.suffix for path in (tmp_path / "cache/models").iterdir()} == {".lock"}
    host.files["/m.gguf"] = weights
    assert fetch(with_digest(url, weights)).read_bytes() == fetch(url).read_bytes() == weights


def test_two_processes_download_once_and_show_progress(host, url, start_pull, fetch, weights):
    host.may_finish.clear()
    first = start_pull(url)
    first.wait_for_line(r"downloading m.gguf: 0 of \d MiB")
    second = start_pull(url)
    second.wait_for_line("waiting for another process")
    host.may_finish.set()
    assert first.process.wait() == second.process.wait() == 0
    assert first.output.splitlines()[-1] == second.output.splitlines()[-1] == str(fetch(url))
    assert (len(host.requests), fetch(url).read_bytes()) == (1, weights)


def test_a_token_reaches_its_own_host_and_no_other(start_host, fetch, weights):
    front, store = start_host(is_secure=True), start_host(is_secure=True)
    front.authorization, store.files["/blob"] = "Bearer secret", weights
    front.redirects = {"/m.gguf": "/moved", "/moved": f"{store.url}/blob?signature=1"}
    with pytest.raises(SetupError, match=f"answered 401; .* --model-token {front.host}=TOKEN"):
        fetch(f"{front.url}/m.gguf")
    assert fetch(f"{front.url}/m.gguf", tokens={front.host: "secret"}).read_bytes() == weights
    assert [each.authorization for each in store.requests] == [None]


def test_a_redirect_from_https_to_http_is_refused(start_host, host, url, fetch):
    front = start_host(is_secure=True)
    front.redirects["/m.gguf"] = url
    with pytest.raises(SetupError, match="from HTTPS to plain HTTP"):
        fetch(f"{front.url}/m.gguf", tokens={host.host: "secret"})
    assert host.requests == []


def test_a_password_or_signature_in_a_url_is_used_and_not_stored(host, url, fetch, tmp_path):
    host.authorization = "Basic bWU6c2VjcmV0QA=="  # me:secret@
    fetch(f"http://me:secret%40@{host.host}/m.gguf?key=secret")
    stored = (tmp_path / "cache").rglob("*")
    assert not any("secret" in path.name for path in stored)
    assert b"secret" not in next(tmp_path.rglob("manifest.json")).read_bytes()


def test_all_shards_of_a_split_model_are_fetched(host, fetch, tiny_model, tmp_path):
    shards = split_gguf(tiny_model, tmp_path, 3)
    host.files = {f"/a%20b/{shard.name}": shard.read_bytes() for shard in shards}
    first = fetch(f"{host.url}/a%20b/{shards[1].name}")
    assert first.name == shards[0].name
    assert all(first.with_name(s.name).read_bytes() == s.read_bytes() for s in shards)
