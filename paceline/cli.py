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
from paceline import commands, flags
from paceline.logs import set_up_logging
from paceline.settings import (
    AccessSettings,
    AdmissionSettings,
    BenchSettings,
    CacheSettings,
    DrafterSettings,
    DrainSettings,
    GatewaySettings,
    LogSettings,
    RedisSettings,
    StatusSettings,
    UpSettings,
    WorkerSettings,
)
from paceline.supervisor import SETUP_ERROR_STATUS


class _Command(NamedTuple):
    summary: str
    run: Callable[[argparse.Namespace], None]
    settings: tuple[type, ...]


_GATEWAY = (GatewaySettings, AccessSettings, AdmissionSettings)
_SERVING = (DrainSettings, RedisSettings)
_UP = (WorkerSettings, UpSettings, *_GATEWAY, *_SERVING, CacheSettings)
_COMMANDS = {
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
    "pull": _Command("fetch a model and print its GGUF's path", commands.pull, (CacheSettings,)),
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
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        for settings in (*command.settings, LogSettings):
            flags.add_flags(subparser, settings)
    subparsers.choices["status"].add_argument(
        "url", metavar="URL", nargs="?", help="a gateway; else the one at --port, or --redis-url"
    )
    subparsers.choices["pull"].add_argument(
        "reference", metavar="REF", help="a GGUF file, a safetensors folder, or OWNER/REPO[:QUANT]"
    )
    subparsers.choices["bench"].add_argument(
        "urls", metavar="[NAME=]URL", nargs="+", help="the servers; ratios are to the first"
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    arguments, unknown = _parser().parse_known_args(argv)
    if unknown:
        groups = _COMMANDS[arguments.command].settings
        known = [s for g in groups for flag in flags.flags_of(g).values() for s in flag.spellings]
        word = unknown[0].partition("=")[0]  # its value may be a secret
        near = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
        hint = f"did you mean {near[0]}?" if near else f"see `paceline {arguments.command} --help`"
        raise SetupError(f"{arguments.command} does not take {word}; {hint}")
    return arguments


def main() -> None:
    # Python's own handler would wait for a native call to end, which may take minutes.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logs = None
    try:
        arguments = _parse(sys.argv[1:])
        logs = flags.resolve(LogSettings, arguments, os.environ)
        set_up_logging(arguments.command, logs)
        _COMMANDS[arguments.command].run(arguments)
    except SetupError as error:
        if logs and logs.log_format == "json":
            logging.getLogger(__name__).error("%s", error)
        else:
            print("paceline:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(SETUP_ERROR_STATUS)
