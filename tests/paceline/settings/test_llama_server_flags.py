"""llama-server's flags that are not settings here."""

import json
import re
import sys
from pathlib import Path

import pytest

from paceline.commands import COMMANDS
from paceline.settings.llama_server_flags import ALWAYS_ON, translate
from tests.support.processes import run_paceline
from tests.support.settings import settings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-lm none", "--no-mmap"),
        ("--load-mode=mmap+mlock -c 9", "--mmap --mlock -c 9"),
        ("-dr gemma3:4b", "-m oci://gemma3:4b"),
        ("--log-jsonl -lv 4 -lv 1", "--log-format json -v"),
        ("-to 600 -to -1", "--read-timeout 600 --read-timeout 10000000"),
        ("-ncffn 0", ""),
    ],
)
def test_a_flag_with_an_equivalent_is_replaced(theirs, ours):
    line = translate(theirs.split())
    assert (line.words, line.notes, line.problems) == (ours.split(), [], [])


def test_the_first_layers_feed_forward_weights_go_to_the_cpu():
    ((pattern, device),) = settings(" ".join(translate(["-ncffn", "2"]).words)).overrides
    names = ["blk.1.ffn_up.weight", "blk.2.ffn_up.weight", "blk.10.ffn_up.weight", "blk.0.ffn_norm"]
    assert (device, [name for name in names if re.search(pattern, name)]) == ("CPU", names[:1])


def test_a_harmless_flag_goes_with_its_value_and_leaves_a_note():
    words = "--keep -1 --no-warmup a.gguf --prio=2 b.gguf --log-colors -c 9 --mirostat 0.0"
    line = translate(words.split())
    assert (line.words, len(line.notes), line.problems) == (["a.gguf", "b.gguf", "-c", "9"], 5, [])
    assert translate(["--mirostat", "2"]).problems


def test_every_flag_in_llama_servers_manual_is_known_and_takes_its_own_words():
    manual = Path(sys.prefix, "share/llama.cpp/tools/server/README.md").read_text()
    rows = re.findall(r"(?m)^\| `((?:-[\w.-]+, )*-[\w.-]+)( [^`]+)?` \|", manual)
    taken = {name for flag in COMMANDS["up"].flags for name in flag.spellings + flag.negations}
    taken |= {*ALWAYS_ON, "-h", "--help", "--list-devices"}
    assert len(rows) > 200
    for spellings, value in rows:
        for flag in set(spellings.split(", ")) - taken:
            line = translate([flag, *["1"] * bool(value), "next"])
            assert flag not in line.words
            assert line.problems or line.words[-1] == "next", flag
            assert line.problems or not value or line.words[0] != "1", flag


def test_all_problems_come_in_one_message_without_any_value_of_an_unknown_flag():
    line = "up --tts-lang en --prio 2 --ssl-key-file k --api-kee secret -np 0 -ctk q3 -lm fast"
    done = run_paceline(*line.split())
    heading, *problems = done.stderr.splitlines()
    assert (done.returncode, heading) == (2, "paceline: the command line has 6 problems:")
    for flag in ("--tts-lang", "--ssl-key-file", "--api-kee", "--parallel", "-type-k", "-lm"):
        assert sum(flag in problem for problem in problems) == 1
    assert "secret" not in done.stderr


def test_notes_are_logged_and_the_log_file_has_them_too(tmp_path):
    log = tmp_path / "my.log"
    done = run_paceline("worker", "--list-devices", "--no-webui", "--log-jsonl", "--log-file", log)
    assert done.returncode == 0, done.stderr
    note = json.loads(log.read_text().splitlines()[0])["message"]
    assert note.startswith("llama-server's --no-webui is ignored")
    assert note in done.stderr
    assert "cannot log to" in run_paceline("models", "--log-file", tmp_path).stderr
