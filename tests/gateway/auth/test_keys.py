"""The keys file."""

import pytest

from common.errors import SetupError
from gateway.auth.keys import KeyRing

FILE = """version = 1

[keys.web]
key = "secret-1"
max_concurrent = 2

[keys]
batch = "secret-2"
"""


@pytest.fixture
def ring_of(tmp_path):
    def ring_of(content, *secrets):
        (tmp_path / "keys.toml").write_bytes(content)
        return KeyRing(secrets, tmp_path / "keys.toml")

    return ring_of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_named_and_given_keys_are_found_and_have_ids_of_their_own(ring_of, encoding, line_end):
    ring = ring_of(FILE.replace("\n", line_end).encode(encoding), "a", "b")
    callers = [ring.find(secret) for secret in (b"secret-1", b"secret-2", b"a", b"b")]
    assert [(caller.name, caller.limit) for caller in callers] == [
        ("web", 2),
        ("batch", None),
        ("default", None),
        ("default", None),
    ]
    assert len({caller.stored_id("r") for caller in callers}) == 4
    assert [ring.find(secret) for secret in (b"", b"secret-", b"secret-11", b"web")] == [None] * 4


def test_a_file_with_no_keys_lets_nobody_in(ring_of):
    assert ring_of(b"[keys]").is_required


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold"),
        (b"secret-1\n", "not TOML .at line 1"),
        (b"secret = 1\n[keys]", "must hold"),
        (b"version = 2\n[keys]", "version"),
        (b"keys = 'secret'", "Expected `object`"),
        (b"[keys.a]\nsecret = 'x'", "entry 1 takes a `key`"),
        (b"[keys.a]\nkey = 'secret'\nmax_concurrent = 0", "at least 1"),
        (b"[keys]\na = 'secret x'", "no spaces"),
        (b"[keys]\n'a secret' = 'x'", "name of entry 1"),
        (b"[keys]\na = 'secret'\nb = 'secret'", "a and b have the same key"),
        (b"[keys]\na = 'secret\xff'", "byte 18"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_no_secret(ring_of, content, message):
    with pytest.raises(SetupError, match=message) as caught:
        ring_of(content)
    assert "secret" not in str(caught.value).partition("keys.toml")[2]
