"""The `paceline` command: parses its arguments, and turns a `SetupError` into one line."""

import argparse
import difflib
import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple, NoReturn

from common.errors import SetupError
from paceline import commands
from paceline.logs import set_up_logging
from paceline.settings import (
    AccessSettings,
    AdmissionSettings,
    BenchSettings,
    CacheSettings,
    DeviceSettings,
    DrafterSettings,
    DrainSettings,
    FetchSettings,
    GatewaySettings,
    LogSettings,
    PairSettings,
    RedisSettings,
    StatusSettings,
    UpSettings,
    WorkerSettings,
    flags,
)
from paceline.settings.config_file import read_config
from paceline.settings.flags import Flag
from paceline.settings.llama_server_flags import NEEDLESS, lacking, normalize_spellings
from paceline.settings.precedence import merged
from paceline.up.supervisor import SETUP_ERROR_STATUS

_PREFIX = "PACELINE_"

log = logging.getLogger(__name__)


class _Command(NamedTuple):
    summary: str
    run: Callable[[argparse.Namespace], None]
    settings: tuple[type, ...]

    @property
    def groups(self) -> tuple[type, ...]:
        return (*self.settings, LogSettings)

    @property
    def flags(self) -> list[Flag]:
        return [flag for group in self.groups for flag in flags.flags_of(group).values()]


_GATEWAY = (GatewaySettings, AccessSettings, AdmissionSettings)
_SERVING = (DrainSettings, RedisSettings)
_UP = (WorkerSettings, UpSettings, *_GATEWAY, *_SERVING, CacheSettings)
_LIKE_LLAMA_SERVER = ("up", "plan", "pair", "worker", "gateway", "drafter")
COMMANDS = {
    "up": _Command("run Redis, a gateway and workers on this machine", commands.up, _UP),
    "plan": _Command("show the memory that `up` would take with these flags", commands.plan, _UP),
    "gateway": _Command("run a gateway alone", commands.gateway, (*_GATEWAY, *_SERVING)),
    "worker": _Command(
        "run a worker alone", commands.worker, (WorkerSettings, *_SERVING, CacheSettings)
    ),
    "drafter": _Command(
        "run a draft model for workers on other machines",
        commands.drafter,
        (DrafterSettings, RedisSettings, CacheSettings),
    ),
    "status": _Command("show the fleet", commands.status, (StatusSettings, RedisSettings)),
    "pull": _Command(
        "fetch a model and print its GGUF's path", commands.pull, (FetchSettings, CacheSettings)
    ),
    "models": _Command("list the cached models", commands.models, (CacheSettings,)),
    "rm": _Command("remove cached models", commands.rm, (CacheSettings,)),
    "pair": _Command(
        "find the best draft model for a target",
        commands.pair,
        (WorkerSettings, PairSettings, CacheSettings),
    ),
    "bench": _Command("compare OpenAI-compatible servers", commands.bench, (BenchSettings,)),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see `{self.prog} --help`)")

    def _get_option_tuples(self, option_string: str) -> list:  # type: ignore[type-arg]
        """No guessing: argparse would read an unknown `-tb 4` as `-t b`, even without
        `allow_abbrev`."""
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
            subparser.add_argument(*NEEDLESS, action="store_true", help=argparse.SUPPRESS)
        if any(issubclass(group, DeviceSettings) for group in command.groups):
            subparser.add_argument(
                "--list-devices", action="store_true", help="print the GPUs, and exit"
            )
    subparsers.choices["status"].add_argument(
        "url", metavar="URL", nargs="?", help="a gateway; else the one at --port, or --redis-url"
    )
    subparsers.choices["pull"].add_argument(
        "reference", metavar="REF", help="in any form that `up -m` takes"
    )
    subparsers.choices["rm"].add_argument("references", metavar="REF", nargs="+")
    subparsers.choices["pair"].add_argument(
        "candidates", metavar="CANDIDATE", nargs="*", help="else cached models, and known drafts"
    )
    subparsers.choices["bench"].add_argument(
        "urls", metavar="[NAME=]URL", nargs="+", help="each is compared with those before it"
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    arguments, unknown = _parser().parse_known_args(normalize_spellings(argv))
    if arguments.command == "pair" and not any(word.startswith("-") for word in unknown):
        arguments.candidates += unknown  # argparse takes only those that stand together
    elif unknown:
        word = unknown[0].partition("=")[0]  # its value may be a secret
        raise SetupError(_explain(arguments.command, word))
    return arguments


def _explain(command: str, word: str) -> str:
    if command in _LIKE_LLAMA_SERVER and word in lacking():
        return f"{word} is a flag of llama-server that Paceline lacks: {lacking()[word]}"
    spellings = {
        name: {s for f in each.flags for s in f.spellings} for name, each in COMMANDS.items()
    }
    near = difflib.get_close_matches(word, spellings[command], n=1, cutoff=0.75)
    hint = f"did you mean {near[0]}?" if near else f"see `paceline {command} --help`"
    if others := [name for name in COMMANDS if word in spellings[name]]:
        hint = f"it is for {', '.join(others)}"
    return f"{command} does not take {word}; {hint}"


def _apply_config(arguments: argparse.Namespace) -> None:
    """The file's settings become variables, and so also reach children."""
    filed = {}
    if path := flags.resolve(LogSettings, arguments, os.environ).config:
        known = {name: command.flags for name, command in COMMANDS.items()}
        filed = read_config(path, arguments.command, known)
    groups = COMMANDS[arguments.command].groups
    given = merged(*(flags.given_as_variables(group, arguments) for group in groups))
    exported = {n: text for n, text in os.environ.items() if n.startswith(_PREFIX) and text}
    result = merged(filed, exported, given)
    for name in {*filed, *exported} - given.keys():
        os.environ[name] = result.get(name, "")


def _warn_of_misspelt_variables() -> None:
    """No error, since Kubernetes sets such variables for a service that is named paceline."""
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
        arguments = _parse(sys.argv[1:])
        _apply_config(arguments)
        logs = flags.resolve(LogSettings, arguments, os.environ)
        set_up_logging(arguments.command, logs)
        _warn_of_misspelt_variables()
        is_listing = getattr(arguments, "list_devices", None)
        (commands.list_devices if is_listing else COMMANDS[arguments.command].run)(arguments)
    except SetupError as error:
        if logs and logs.log_format == "json":
            log.error("%s", error)
        else:
            print("paceline:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(SETUP_ERROR_STATUS)
