"""Which models a settings file and a folder name, and what an edit changes."""

import pytest

from common.errors import SetupError
from paceline.commands import flags_by_command
from paceline.settings.config_file import read_config
from paceline.up.on_demand.sources import Sources

TWO = "c = 512\n[models.a]\nmodel = 'a.gguf'\n[models.b]\nmodel = 'b.gguf'\nc = 256\n"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.gguf").touch()
    return tmp_path / "settings.toml"


def read(config, text, folder=None, **flags):
    config.write_text(text)
    return Sources(config, folder, [flags])


def settle(sources):
    for _ in range(3):
        sources.poll()
    return sources.models


def test_a_models_own_settings_come_before_flags_and_those_before_the_shared_ones(config):
    text = f"np = 3\nsleep-idle-seconds = 5\n{TWO}alias = ['x', 'y']\npin = true"
    a, b = read(config, text, PACELINE_CTX_SIZE="1024").models.values()
    assert (a.settings.cells, a.settings.slots, a.aliases) == (1024, 3, ())
    assert (b.settings.cells, b.settings.slots, b.aliases) == (256, 3, ("x", "y"))
    assert (a.residence.is_pinned, b.residence.is_pinned) == (False, True)
    assert a.residence.idle_seconds == 5


def test_the_model_of_m_comes_first_and_keeps_its_draft_model_and_names_to_itself(config):
    text = "m = 'b.gguf'\nmd = 'a.gguf'\na = 'chat,gpt'\n[models.other]\nhf = 'some/one'"
    chat, other = read(config, text).models.values()
    assert (chat.name, chat.aliases, chat.settings.draft_reference) == ("chat", ("gpt",), "a.gguf")
    assert (other.settings.reference, other.settings.draft_reference) == ("hf://some/one", None)


def test_a_name_may_have_dots_or_be_the_models_reference(config):
    text = "[models.qwen2.5]\nm = 'a.gguf'\n[models.qwen2]\nm = 'b.gguf'\n[models.'some/one:Q8_0']"
    references = {name: each.settings.reference for name, each in read(config, text).models.items()}
    assert references == {"qwen2": "b.gguf", "qwen2.5": "a.gguf", "some/one:Q8_0": "some/one:Q8_0"}


def test_the_table_of_the_models_command_still_holds_its_settings(config):
    assert list(read(config, f"[models]\ncache-dir = 'x'\n{TWO[8:]}").models) == ["a", "b"]
    assert read_config(config, "models", flags_by_command()) == {"PACELINE_CACHE_DIR": "x"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{TWO}port = 1", r'\[models."b"\] of .* has port, which is no setting there'),
        (f"{TWO}alias = 'a'", "a is a name of both a and b"),
        (f"{TWO}rpc = 'localhost:1'", "b has --rpc"),
        ("[models.'a,b']", "must have no comma"),
        ("[models.'https://me:secret@localhost/a.gguf']", "^(?!.*secret).*give a URL as"),
        ("[[models]]\nm = 'a.gguf'", r"a table of its own: \[models.NAME\]"),
    ],
)
def test_a_mistake_is_named(config, text, problem):
    with pytest.raises(SetupError, match=problem):
        read(config, text)


def test_a_folders_models_are_named_as_in_llama_server_and_companions_are_left_out(config):
    folder = config.parent / "models"
    files = (
        "one.gguf mmproj-one.gguf mtp-one.gguf .one.gguf notes.txt two.gguf.part a,b.gguf "
        "split-00001-of-00002.gguf split-00002-of-00002.gguf "
        "own/x-Q4.gguf own/mmproj-F16.gguf both/q4.gguf both/q8.gguf"
    )
    for file in files.split():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).touch()
    models = read(config, "[models.one]\nc = 9", folder).models
    assert list(models) == ["one", "a-b", "both/q4", "both/q8", "own", "split"]
    assert (models["one"].settings.cells, models["own"].settings.cells) == (9, None)
    watched = {name: [path.name for path in each.recipe.files] for name, each in models.items()}
    assert watched["one"] == ["one.gguf", "mmproj-one.gguf"]
    assert watched["split"] == ["split-00001-of-00002.gguf", "split-00002-of-00002.gguf"]


def test_a_file_that_a_table_names_is_not_listed_again_from_the_folder(config, monkeypatch):
    monkeypatch.setenv("HOME", str(config.parent))
    assert list(read(config, "[models.x]\nm = '~/a.gguf'", config.parent).models) == ["x", "b"]


def test_deleting_a_file_that_has_a_table_holds_up_no_other_change(config):
    sources = read(config, "[models.a]\nc = 9", config.parent)
    (config.parent / "a.gguf").unlink()
    (config.parent / "new.gguf").touch()
    assert list(settle(sources)) == ["a", "b", "new"]
    assert sources.models["a"].recipe.files == {config.parent / "a.gguf": None}


def test_a_file_that_is_still_growing_is_not_taken_and_holds_up_no_other(config):
    sources = read(config, "", config.parent)
    (config.parent / "whole.gguf").touch()
    for size in range(1, 5):
        (config.parent / "growing.gguf").write_bytes(bytes(size))
        sources.poll()
    assert list(sources.models) == ["a", "b", "whole"]
    assert "growing" in settle(sources)


def test_only_an_edit_that_a_worker_depends_on_changes_a_recipe(config, caplog):
    sources = read(config, TWO)
    before = sources.models
    config.write_text(f"port = 9\n{TWO.replace('512', '1024')}alias = 'x'\npin = true")
    after = settle(sources)
    assert after["a"].recipe != before["a"].recipe
    assert (after["b"].recipe, after["b"].aliases) == (before["b"].recipe, ("x",))
    assert caplog.messages == [f"port in {config} takes effect at the next start"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{TWO}[models.c", "is not TOML"),
        ("", "lists no model"),
        (TWO.replace("a.gguf", "typo.gguf"), "no model at typo.gguf"),
        (f"{TWO}np = 0", "must be a whole number"),
    ],
)
def test_a_bad_edit_is_one_line_and_changes_nothing(config, caplog, text, problem):
    sources = read(config, TWO)
    before = sources.models
    config.write_text(text)
    assert settle(sources) == settle(sources) == before
    (line,) = caplog.messages
    assert problem in line
    config.write_text(TWO.partition("[models.b]")[0])
    assert list(settle(sources)) == ["a"]


def test_a_replaced_adapter_changes_its_models_recipe(config, tmp_path):
    (adapter := tmp_path / "adapter.gguf").write_text("one")
    sources = read(config, "[models.a]\nmodel = 'a.gguf'\nlora-scaled = 'adapter.gguf:0.5'")
    before = sources.models["a"].recipe
    adapter.write_text("another")
    assert settle(sources)["a"].recipe != before
