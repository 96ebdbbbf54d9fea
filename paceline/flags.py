"""Declares a setting once, and derives its flag, variable, default and help from that."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from common.errors import SetupError

_Value = TypeVar("_Value")
_Settings = TypeVar("_Settings")
_Number = TypeVar("_Number", int, float)

_YES, _NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


@dataclasses.dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    default: str | None
    help: str
    bare: str | None  # the value that the flag has when none follows it
    is_secret: bool

    @property
    def long(self) -> str:
        return next(spelling for spelling in self.spellings if spelling.startswith("--"))

    @property
    def variable(self) -> str:
        return "PACELINE_" + self.long[2:].upper().replace("-", "_")


def setting(
    spellings: str,
    metavar: str | None,
    parse: Callable[[str], Any],
    default: str | None,
    help: str,
    bare: str | None = None,
    is_secret: bool = False,
) -> Any:
    """A dataclass field. `parse` raises ValueError with what it expected."""
    flag = Flag(tuple(spellings.split()), metavar, parse, default, help, bare, is_secret)
    return dataclasses.field(metadata={"flag": flag})


def flags_of(settings: Any) -> dict[str, Flag]:
    return {field.name: field.metadata["flag"] for field in dataclasses.fields(settings)}


def add_flags(parser: argparse.ArgumentParser, settings: type) -> None:
    for name, flag in flags_of(settings).items():
        default = f"default: {flag.default}; " if flag.default and flag.metavar else ""
        text = flag.help and f"{flag.help} ({default}{flag.variable})".replace("%", "%%")
        options: dict[str, Any] = {"metavar": flag.metavar}
        if flag.metavar is None:
            options = {"action": "store_const", "const": "true"}
        elif flag.bare is not None:
            options |= {"nargs": "?", "const": flag.bare}
        parser.add_argument(*flag.spellings, dest=name, help=text or argparse.SUPPRESS, **options)


def given_as_variables(settings: type, arguments: argparse.Namespace) -> dict[str, str]:
    """The flags on the command line, in the form that hands them on to a child process."""
    given = {flag.variable: getattr(arguments, name) for name, flag in flags_of(settings).items()}
    return {variable: text for variable, text in given.items() if text is not None}


def resolve(
    settings: type[_Settings], arguments: argparse.Namespace, environment: Mapping[str, str]
) -> _Settings:
    """A flag beats a variable, which beats the default. An empty variable counts as unset."""
    values = {}
    for name, flag in flags_of(settings).items():
        source, text = flag.long, getattr(arguments, name)
        if text is None:
            source, text = flag.variable, environment.get(flag.variable) or flag.default
        try:
            values[name] = None if text is None else flag.parse(text)
        except ValueError as expected:
            given = "" if flag.is_secret else f", not {text!r}"
            raise SetupError(f"{source} must be {expected}{given}") from None
    return settings(**values)


def number(kind: type[_Number], least: float, most: float = math.inf) -> Callable[[str], _Number]:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"

    def parse(text: str) -> _Number:
        try:
            value = kind(text)
            if least <= value <= most and value != math.inf:
                return value
        except ValueError:
            pass
        raise ValueError(f"{noun} {bounds}")

    return parse


def choice(*options: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return text.lower()

    return parse


def word_or(words: Mapping[str, Any], parse: Callable[[str], _Value]) -> Callable[[str], Any]:
    def parse_either(text: str) -> Any:
        try:
            return words[text.lower()] if text.lower() in words else parse(text)
        except ValueError as expected:
            raise ValueError(f"{', '.join(words)} or {expected}") from None

    return parse_either


def switch(text: str) -> bool:
    return choice(*_YES, *_NO)(text) in _YES


def not_empty(text: str) -> str:
    if not text.strip():
        raise ValueError("some text")
    return text


def expand(text: str) -> Path:
    """As a shell does: a `~name` that is no user's stays as it is, where `Path` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
