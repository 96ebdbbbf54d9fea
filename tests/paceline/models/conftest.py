"""Servers to fetch models from, and a cache to fetch them into."""

import ssl

import pytest

from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings.model import FetchSettings
from tests.support.file_host import FileHost


@pytest.fixture(autouse=True)
def _hide_the_users_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))


@pytest.fixture
def weights(tiny_model):
    return tiny_model.read_bytes()


@pytest.fixture
def start_host(cleanup, certificate_and_key, monkeypatch):
    def start(*, is_secure=False):
        context = None
        if is_secure:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate_and_key)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate_and_key[0]))
        host = FileHost(context)
        cleanup.callback(host.close)
        return host

    return start


@pytest.fixture
def host(start_host):
    return start_host()


@pytest.fixture
def fetch(tmp_path):
    def fetch(text, tokens=None, is_offline=False):
        settings = FetchSettings(hf_token=None, model_tokens=tokens, offline=is_offline)
        return pull(parse_reference(text), tmp_path / "cache", settings)

    return fetch
