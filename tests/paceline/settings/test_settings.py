"""From flags and variables to a worker's configuration."""

import re

import pytest
from redis.connection import parse_url

from common.errors import SetupError
from paceline.commands import COMMANDS
from paceline.manual import manual
from paceline.settings import flags
from paceline.settings.build_worker_config import worker_config
from paceline.settings.gateway import AccessSettings
from paceline.settings.llama_server_flags import ALWAYS_ON, alternatives
from paceline.settings.shared import RedisSettings
from paceline.settings.worker import DEFAULT_DRAFT, DEFAULT_TARGET, WorkerSettings
from tests.support.processes import ROOT
from tests.support.settings import parse, settings


def test_a_flag_overrides_a_variable_which_overrides_the_default():
    assert settings().slots == settings(PACELINE_PARALLEL="").slots == 4
    assert settings(PACELINE_PARALLEL="2").slots == 2
    assert settings("-np 3", PACELINE_PARALLEL="2").slots == 3


def test_a_switch_that_a_variable_has_set_can_be_undone():
    assert settings(PACELINE_NO_MMAP="1").no_mmap
    assert not settings("--mmap", PACELINE_NO_MMAP="1").no_mmap
    assert flags.given_as_words(WorkerSettings, parse("--mmap --mlock")) == ["--mmap", "--mlock"]


def test_llama_servers_other_ways_to_write_a_flag_are_taken():
    theirs = settings("--n_gpu_layers 9 --ctx_size=64 -fa 1 --lora-scaled a_b.gguf -0.5 -a a_b")
    assert theirs == settings("-ngl 9 -c 64 -fa on --lora-scaled a_b.gguf:-0.5 -a a_b")
    assert theirs.alias == "a_b"


def test_a_bad_variable_is_named():
    with pytest.raises(SetupError, match="PACELINE_CTX_SIZE must be auto or a whole number"):
        settings(PACELINE_CTX_SIZE="8k")


def test_flags_reach_a_child_process_unchanged():
    line = "-m a -fa -ngl -1 -ts 3,1 -dev A,B -ctk Q8_0 --speculate 3"
    assert settings(**flags.given_as_variables(WorkerSettings, parse(line))) == settings(line)


def cors_origins(text):
    return flags.flags_of(AccessSettings)["cors_origins"].parse(text)


def test_origins_are_written_as_a_browser_sends_them():
    assert cors_origins("HTTPS://Chat.Example:443/, http://[::1]:3000 http://bücher.test,*,") == (
        "https://chat.example",
        "http://[::1]:3000",
        "http://xn--bcher-kva.test",
        "*",
    )


@pytest.mark.parametrize(
    "text", ["localhost:3000", "https://a.test/chat", "https://*.a.test", "http://a:x"]
)
def test_an_origin_that_could_never_match_is_refused(text):
    with pytest.raises(ValueError, match="origins such as"):
        cors_origins(text)


@pytest.mark.parametrize(
    "url", ["redis://host:1/2", "rediss://me@host", "redis://me:old@host", "unix:///a@b"]
)
def test_a_password_joins_any_redis_url(url):
    password = r"p@ss/w:rd #%41\1é"
    assert parse_url(RedisSettings(url, password).url) == parse_url(url) | {"password": password}


@pytest.fixture
def config(monkeypatch, tiny_model, tmp_path):
    pulled = []
    for module in ("build_worker_config", "drafter_choice"):
        monkeypatch.setattr(
            f"paceline.settings.{module}.pull", lambda ref, *_: pulled.append(ref) or tiny_model
        )
    monkeypatch.setattr("paceline.models.head_search.offered", lambda *_: [])
    return lambda line: (worker_config(settings(line), tmp_path), pulled)


@pytest.mark.parametrize(
    ("line", "references"),
    [
        ("", [DEFAULT_TARGET, DEFAULT_DRAFT]),
        ("--speculate off", [DEFAULT_TARGET]),
        ("-m a/b:q4_0", ["a/b:Q4_0"]),
        ("-md c/d:F16", [DEFAULT_TARGET, "c/d:F16"]),
    ],
)
def test_only_the_default_target_has_a_default_draft(config, line, references):
    _, pulled = config(line)
    assert [f"{reference.id}:{reference.quant}" for reference in pulled] == references


def test_the_bounds_on_a_draft_reach_the_worker_and_must_leave_room(config):
    drafting = config("--draft-max 24 --draft-min 5 --draft-p-min 0.8")[0].drafting
    assert (drafting.max_length, drafting.min_length, drafting.min_confidence) == (24, 5, 0.8)
    assert config("--draft-max 0 --draft-min 5")[0].drafting is None
    with pytest.raises(SetupError, match="--draft-min 5 is above --speculate 3"):
        config("--speculate 3 --draft-min 5")


def test_the_draft_follows_the_target_except_where_it_has_its_own_flag(config):
    built, _ = config("-ctk q8_0 -ctv q4_0 -ctkd f32 -ngl 9 -ngld 3 -ts 2/1 -devd none")
    shown = [
        (model.key_type, model.value_type, model.gpu_layers, model.devices, model.tensor_split)
        for model in (built.target, built.draft)
    ]
    assert shown == [("q8_0", "q4_0", 9, None, (2, 1)), ("f32", "q4_0", 3, (), None)]


def test_experts_are_placed_for_the_target_and_the_draft_apart(config):
    built, _ = config("-ot a{1,2}=CPU -ot z=cpu -ncmoe 2 -cmoed")
    names = ("blk.1.ffn_up_exps.weight", "blk.11.ffn_up_exps.weight", "blk.1.ffn_up.weight")

    def on_cpu(model):
        patterns = [pattern for pattern, _ in model.placement.overrides]
        return [any(re.search(pattern, name) for pattern in patterns) for name in names]

    assert built.target.placement.overrides[:2] == (("a{1,2}", "CPU"), ("z", "cpu"))
    assert (on_cpu(built.target), on_cpu(built.draft)) == (
        [True, False, False],
        [True, True, False],
    )


def test_hugging_faces_flags_name_repositories(config):
    _, pulled = config("-hf a/b:q4_0 -hff sub/m.gguf -hfd c/d:q8_0")
    assert [reference.source for reference in pulled] == ["hf://a/b/sub/m.gguf", "c/d:Q8_0"]


def test_no_flag_of_llama_servers_is_said_to_be_lacking_while_it_is_taken():
    taken = {
        spelling for flag in COMMANDS["up"].flags for spelling in flag.spellings + flag.negations
    }
    assert not taken & set(ALWAYS_ON)
    only_for_up = {"--models-dir", "--models-max", "--sleep-idle-seconds"}  # others explain them
    assert (taken | set(ALWAYS_ON)) & set(alternatives()) == only_for_up


def test_the_settings_reference_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == manual(), (
        "run `python -m paceline.manual > docs/settings.md`"
    )
