"""Each released command, flag, variable and settings key is still taken."""

import json

from paceline.commands import COMMANDS
from tests.support.processes import run_paceline

SETTINGS = "keys and default by variable"


def test_each_command_takes_its_flags(release):
    """The command lists all its problems, and only the made-up flag and values may be there."""
    for command, described in release.read("commands").items():
        words = ["operand"] * len(described["operands"])
        words += f"{described['switches']} {described['with optional value']}".split()
        for flag in f"{described['with value']} {described['with optional value']}".split():
            words += [flag, "1"]
        done = run_paceline(command, *words, "--end-of-flags")
        lines = done.stderr.splitlines()
        [problem] = [line for line in lines[len(lines) > 1 :] if " must be " not in line]
        assert f" {command} does not take --end-of-flags;" in problem


def test_each_variable_is_read_by_the_same_flags_and_takes_its_released_default(release):
    for command, described in release.read("commands").items():
        flags = {flag.variable: flag for flag in COMMANDS[command].flags}
        for variable, (keys, default) in described[SETTINGS].items():
            assert variable in flags, command
            assert set(keys.split()) <= {each.lstrip("-") for each in flags[variable].spellings}
            if default is not None:
                flags[variable].read(default, variable)


def test_each_settings_key_is_taken_in_its_commands_table(release, tmp_path):
    """Every table's keys are checked, whichever command runs. An empty value counts as unset."""
    lines = []
    for command, described in release.read("commands").items():
        keys = {key for names, _ in described[SETTINGS].values() for key in names.split()}
        lines += [f"[{command}]", *(f'{json.dumps(key)} = ""' for key in sorted(keys))]
    (tmp_path / "all.toml").write_text("\n".join(lines))
    done = run_paceline("models", "--config", tmp_path / "all.toml", "--cache-dir", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
