"""Settings from a TOML file."""

import pytest

from common.errors import SetupError
from paceline.commands import COMMANDS
from paceline.settings.config_file import read_config
from tests.support.processes import run_paceline

TEXT = """version = 1
model = "modèle: 7b.gguf"
ctx_size = 4096.0
-np = 2
mlock = true
tensor-split = [3, 1]
port = 9000
chat-template-kwargs = { enable_thinking = false }

[drafter]
model = 'C:\\draft.gguf'
"""


@pytest.fixture
def read(tmp_path):
    def read(text, command="up", encoding="utf-8"):
        (tmp_path / "a.toml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "a.toml", command, {n: c.flags for n, c in COMMANDS.items()})

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_of_version_1_is_read_however_it_was_saved(read, encoding, ending):
    assert read(TEXT.replace("\n", ending), encoding=encoding) == {
        "PACELINE_MODEL": "modèle: 7b.gguf",
        "PACELINE_CTX_SIZE": "4096",
        "PACELINE_PARALLEL": "2",
        "PACELINE_MLOCK": "true",
        "PACELINE_TENSOR_SPLIT": "3,1",
        "PACELINE_PORT": "9000",
        "PACELINE_CHAT_TEMPLATE_KWARGS": '{"enable_thinking": false}',
    }


def test_a_command_takes_what_it_has_and_its_own_table_comes_first(read):
    assert read(TEXT, "status") == {"PACELINE_PORT": "9000"}
    assert read(TEXT, "drafter")["PACELINE_MODEL"] == "C:\\draft.gguf"


def test_up_reads_the_tables_of_its_parts_and_plan_reads_ups(read):
    text = "jinja = true\n[up]\nnp = 3\n[gateway]\napi-key = 'k'\n[worker]\nnp = 2\nc = 9"
    expected = {"PACELINE_PARALLEL": "3", "PACELINE_CTX_SIZE": "9"}
    assert read(text, "up") == read(text, "plan") == expected | {"PACELINE_API_KEY": "k"}
    assert read(text, "pair") == expected


def test_naming_a_model_overrules_every_way_in_which_it_was_named_before(read):
    text = "hf-repo = 'a/b'\nhf-file = 'm.gguf'\n[drafter]\nm = 'd.gguf'\n[worker]\nhf = 'c/d'"
    assert read(text, "drafter") == {"PACELINE_MODEL": "d.gguf"}
    assert read(text, "worker") == {"PACELINE_HF_REPO": "c/d"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("ctx-sise = 1", "has ctx-sise, which is no setting there; did you mean ctx-size"),
        ("[worker]\nport = 1", "has port, which is no setting there"),
        ("[wroker]", "no command; did you mean worker"),
        ("mirostat = 2", "llama-server's mirostat, which Paceline lacks: its samplers"),
        ("parallel = 0", r"parallel in .*a.toml must be a whole number"),
        ("api-key = 'top secret'", "must be ASCII with no spaces, and not empty$"),
        ("model = a.gguf", "is not TOML: .* line 1"),
        ("version = 2", "has version 2, and this release reads 1"),
        ('version = "1"\nversoin = 1', "has versoin, which is no setting"),
    ],
)
def test_a_mistake_is_named(read, text, problem):
    with pytest.raises(SetupError, match=problem):
        read(text)


def test_a_flag_overrides_a_variable_which_overrides_the_file(tiny_model, tmp_path):
    config = tmp_path / "my settings.toml"
    config.write_text(
        "hf-repo = 'a/b'\nhff = 'm.gguf'\noffline = true\nc = 300\nctk = 'f32'\nctv = 'f32'"
    )
    variables = {"PACELINE_CACHE_TYPE_K": "bf16", "PACELINE_CACHE_TYPE_V": "bf16"}
    done = run_paceline("plan", "--config", config, "-m", tiny_model, "-ctv", "f16", **variables)
    assert done.stdout.splitlines()[2].split()[2:5] == ["300", "bf16,", "f16"], done.stderr


def test_a_misspelt_variable_gets_a_warning(tmp_path):
    done = run_paceline(
        "models", "--cache-dir", tmp_path, PACELINE_CTX_SISE="1", LLAMA_ARG_HOST="a"
    )
    assert "PACELINE_CTX_SISE is no setting; did you mean PACELINE_CTX_SIZE?" in done.stderr
    assert "LLAMA_ARG_HOST is not read" in done.stderr
