"""The entry point: parses the arguments, runs a command, and prints a `SetupError` as one line."""

import argparse
import difflib
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import NoReturn

from common.errors import SetupError
from paceline.commands import COMMANDS, flags_by_command, list_devices
from paceline.logs import set_up_logging
from paceline.settings import flags
from paceline.settings.config_file import read_config
from paceline.settings.llama_server_flags import (
    ALWAYS_ON,
    IGNORED_BY_GATEWAYS,
    PROJECTOR_FLAGS,
    PROJECTOR_SWITCHES,
    Translation,
    is_flag,
    normalize_spellings,
    translate,
)
from paceline.settings.model import DeviceSettings
from paceline.settings.precedence import merged
from paceline.settings.shared import LogSettings
from paceline.up.supervisor import SETUP_ERROR_STATUS

_PREFIX = "PACELINE_"
_LIKE_LLAMA_SERVER = ("up", "plan", "pair", "worker", "gateway", "drafter")

log = logging.getLogger(__name__)


class _ProblemsError(SetupError):
    """All that is wrong with a command line, so that one run shows what to mend."""

    def __init__(self, problems: list[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems[0])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see `{self.prog} --help`)")

    def _get_option_tuples(self, option_string: str) -> list:  # type: ignore[type-arg]
        """Turns off prefix matching, by which argparse reads an unknown `-tq 4` as `-t q`, even
        without `allow_abbrev`."""
        return []


def _parser() -> _Parser:
    parser = _Parser(prog="paceline", description="Serve GGUF models to many users at once.")
    parser.add_argument("--version", action="version", version=f"paceline {version('paceline')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        for settings in command.groups:
            flags.add_flags(subparser, settings)
        if name in _LIKE_LLAMA_SERVER:
            ignored = ALWAYS_ON + (IGNORED_BY_GATEWAYS if name == "gateway" else ())
            subparser.add_argument(*ignored, action="store_true", help=argparse.SUPPRESS)
        if name in ("gateway", "drafter"):
            subparser.add_argument(*PROJECTOR_SWITCHES, action="store_true", help=argparse.SUPPRESS)
            subparser.add_argument(*PROJECTOR_FLAGS, help=argparse.SUPPRESS)
        if any(issubclass(group, DeviceSettings) for group in command.groups):
            subparser.add_argument(
                "--list-devices", action="store_true", help="print the GPUs, and exit"
            )
    subparsers.choices["status"].add_argument(
        "url", metavar="URL", nargs="?", help="a gateway; by default --port or --redis-url is used"
    )
    subparsers.choices["pull"].add_argument(
        "reference", metavar="REF", help="in any form that `up -m` takes"
    )
    subparsers.choices["rm"].add_argument("references", metavar="REF", nargs="+")
    subparsers.choices["pair"].add_argument(
        "candidates",
        metavar="CANDIDATE",
        nargs="*",
        help="by default the target's heads, and known and cached draft models",
    )
    subparsers.choices["bench"].add_argument(
        "urls", metavar="[NAME=]URL", nargs="+", help="each is compared with those before it"
    )
    return parser


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns the arguments, and notes on those that are ignored. Raises all problems at once."""
    words = normalize_spellings(argv)
    line = Translation(words)
    if words and words[0] in _LIKE_LLAMA_SERVER:
        line = translate(words, {s for flag in COMMANDS[words[0]].flags for s in flag.spellings})
    try:
        arguments, unknown = _parser().parse_known_args(line.words)
    except SetupError as error:
        raise _ProblemsError([*line.problems, str(error)]) from None
    if arguments.command == "pair" and not any(word.startswith("-") for word in unknown):
        arguments.candidates += unknown  # argparse takes only the first run of positionals
        unknown = []
    # What follows an unknown flag is taken for its value, which may be a secret.
    named = [word for i, word in enumerate(unknown) if is_flag(word) or i == 0]
    problems = line.problems
    problems += [_explain_unknown(arguments.command, word.partition("=")[0]) for word in named]
    for group in COMMANDS[arguments.command].groups:
        problems += flags.bad_values(group, arguments)
    if problems:
        raise _ProblemsError(problems)
    return arguments, line.notes


def _explain_unknown(command: str, word: str) -> str:
    spellings = {
        name: {s for f in each.flags for s in f.spellings} for name, each in COMMANDS.items()
    }
    near = difflib.get_close_matches(word, spellings[command], n=1, cutoff=0.75)
    hint = f"did you mean {near[0]}?" if near else f"see `paceline {command} --help`"
    if others := [name for name in COMMANDS if word in spellings[name]]:
        hint = f"it is for {', '.join(others)}"
    return f"{command} does not take {word}; {hint}"


def _apply_config(arguments: argparse.Namespace) -> None:
    """Exports the settings of --config as variables, so that they also reach child processes."""
    from_file = {}
    if path := flags.resolve(LogSettings, arguments).config:
        from_file = read_config(path, arguments.command, flags_by_command())
    groups = COMMANDS[arguments.command].groups
    given = merged(*(flags.given_as_variables(group, arguments) for group in groups))
    exported = {n: text for n, text in os.environ.items() if n.startswith(_PREFIX) and text}
    result = merged(from_file, exported, given)
    arguments.overrides_of_file = exported, given  # for `up`, which reads the file again
    for name in {*from_file, *exported} - given.keys():
        os.environ[name] = result.get(name, "")


def _warn_of_misspelt_variables() -> None:
    """Only warns, since Kubernetes sets PACELINE_* variables for a service of that name."""
    known = {flag.variable[len(_PREFIX) :] for each in COMMANDS.values() for flag in each.flags}
    for name in (each[len(_PREFIX) :] for each in os.environ if each.startswith(_PREFIX)):
        if name not in known and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            log.warning("%s is no setting; did you mean %s?", _PREFIX + name, _PREFIX + near[0])
    if theirs := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        log.warning(
            "llama-server's %s is not read; Paceline's start with %s", ", ".join(theirs), _PREFIX
        )


def main() -> None:
    # Python's own handler would wait for a native call to end, which may take minutes.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logs = None
    try:
        arguments, notes = _parse(sys.argv[1:])
        _apply_config(arguments)
        logs = flags.resolve(LogSettings, arguments)
        set_up_logging(arguments.command, logs)
        for note in notes:
            log.warning("%s", note)
        _warn_of_misspelt_variables()
        is_listing = getattr(arguments, "list_devices", None)
        (list_devices if is_listing else COMMANDS[arguments.command].run)(arguments)
    except SetupError as error:
        if logs and logs.log_format == "json":
            log.error("%s", error)
        elif isinstance(error, _ProblemsError) and error.problems[1:]:
            heading = f"paceline: the command line has {len(error.problems)} problems:"
            print(heading, *error.problems, sep="\n  - ", file=sys.stderr)
        else:
            print("paceline:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(SETUP_ERROR_STATUS)
