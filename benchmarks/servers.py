"""Starts the servers that a benchmark compares, each given as NAME=COMMAND."""

import argparse
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from paceline.bench.processes import Server, serving


def parser_with_servers(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND", type=_named_command)
    return parser


@contextmanager
def serving_all(commands: Sequence[tuple[str, list[str]]]) -> Iterator[dict[str, Server]]:
    """Starts one server at a time, so that none measures itself while another loads."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(serving(command)) for name, command in commands}


def _named_command(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    if not command:
        raise argparse.ArgumentTypeError("each server needs a name and a command")
    return name, shlex.split(command)
