"""Prints the settings reference: python -m paceline.manual > docs/settings.md"""

import inspect
import textwrap
from collections.abc import Iterable

from paceline.commands import COMMANDS
from paceline.settings import flags
from paceline.settings.llama_server_flags import ALWAYS_ON, EQUIVALENTS

_BAR = r"\|"
_OPENING = """# Settings

<!-- Change paceline/settings, and run `python -m paceline.manual > docs/settings.md`. -->

A flag overrides a variable, which overrides the file, which overrides the default. A flag's
variable is named after its first long form: `--ctx-size` is `PACELINE_CTX_SIZE`. An empty variable
counts as unset. `--list-devices`, which prints the GPUs' names and exits, is only a flag.

`--config FILE` reads TOML, whose keys are the flags' names. Keys at the top are for every command
that has the setting. Those in a command's table override them for that command. `up` also reads
`[gateway]` and `[worker]`, and `plan` and `pair` read what `up` does. Relative paths start from the
working folder. `version` is that of the file's format, and may be left out. An unknown
key is an error, and a `PACELINE_*` variable that looks misspelt gets a warning. Each
`[models.NAME]` table is one of [several models](several-models.md) for `up`.

```toml
version = 1
model = "ollama://qwen2.5-coder:14b"
model-draft = "auto"
ctx-size = 16384
api-key = ["first", "second"]

[drafter]
model = "ollama://qwen2.5-coder:0.5b"
```
"""


def manual() -> str:
    commands_of: dict[type, list[str]] = {}
    for name, command in COMMANDS.items():
        for group in (part for each in command.groups for part in reversed(each.__mro__[:-1])):
            commands_of.setdefault(group, []).append(f"`{name}`")
    ignored = _listed(ALWAYS_ON)
    closing = (
        "## llama-server's other flags\n\n"
        f"These are accepted and ignored, since Paceline always works that way:\n{ignored}.\n\n"
        f"These stand for settings above, as flags only:\n{_listed(EQUIVALENTS)}.\n\n"
        "A flag that only tunes llama-server, such as `--prio`, `--numa`, `--no-warmup` or\n"
        "`--threads-http`, is ignored with a note in the log. Any other is an error that names\n"
        "the nearest alternative. `LLAMA_ARG_*` is not read.\n"
    )
    return "\n".join([_OPENING, *(_section(*each) for each in commands_of.items()), closing])


def _listed(spellings: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{flag}`" for flag in spellings), 99, break_on_hyphens=False)


def _section(group: type, commands: list[str]) -> str:
    title = (group.__doc__ or "").removesuffix(".")
    lines = [f"## {title}", "", f"For {', '.join(commands)}.", ""]
    lines += ["| Flag | Value | Default | Meaning |", "|---|---|---|---|"]
    for name, flag in flags.flags_of(group).items():
        if flag.help and name in inspect.get_annotations(group):
            spellings = ", ".join(f"`{spelling}`" for spelling in flag.spellings)
            value, default = (
                f"`{t}`" if t and flag.metavar else "" for t in (flag.metavar, flag.default)
            )
            undoing = f". `{flag.negations[-1]}` undoes it" if flag.negations else ""
            cells = spellings, value, default, flag.help + undoing
            lines.append(f"| {' | '.join(cell.replace('|', _BAR) for cell in cells)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(manual(), end="")
