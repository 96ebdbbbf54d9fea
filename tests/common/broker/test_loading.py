"""What a worker that is loading, or refuses to start, tells the fleet."""

import pytest

from common.broker.worker_side import loading
from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from paceline.models.reference import parse_reference
from tests.support.waiting import wait_for


def view(fleet):
    return fleet.run(fleet.gateway.fleet())


def test_a_refusal_withdraws_the_announcement_and_restarts_make_none(fleet, monkeypatch):
    def refuse():
        with loading(fleet.redis, "m", "damaged"):
            wait_for(lambda: view(fleet).loading)
            raise SetupError("it is damaged")

    with pytest.raises(SetupError):
        refuse()
    assert not view(fleet).loading

    answers, send = [], fleet.redis.evalsha
    with monkeypatch.context() as patch:
        patch.setattr(fleet.redis, "evalsha", lambda *words: answers.append(send(*words)))
        with loading(fleet.redis, "m", "damaged"):
            wait_for(lambda: answers)
            assert not view(fleet).loading
            with loading(fleet.redis, "m", "another host"):
                wait_for(lambda: view(fleet).loading)
    fleet.redis.delete("paceline:loading")
    with loading(fleet.redis, "m", "damaged"):  # its last start succeeded
        wait_for(lambda: view(fleet).loading)


def unmarked(path):
    raise SetupError(f"cannot convert: no such file {path}")


@pytest.mark.parametrize("folder", ["/home/alice/secret project", "secret: a/b.gguf/secret c"])
@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (GgufHeader.read, "cannot read sha256-abc: No such file or directory"),
        (lambda path: parse_reference(str(path)), "no model at sha256-abc"),
        (unmarked, "cannot convert"),
    ],
)
def test_a_refusal_names_no_folder(fleet, tmp_path, folder, fail, cause):
    path = tmp_path / folder.lstrip("/") / "sha256-abc"
    with pytest.raises(SetupError, match="secret"), loading(fleet.redis, "m"):
        fail(path)
    assert [fault.cause for fault in view(fleet).faults] == [f"it refused to start: {cause}"]
