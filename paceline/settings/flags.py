"""Declares a setting once, and derives its flag, variable, default and help from that."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from common.errors import SetupError

_Settings = TypeVar("_Settings")


@dataclasses.dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    default: str | None
    help: str
    bare: str | None  # the value that the flag has when none follows it
    is_secret: bool
    is_repeatable: bool  # its values are joined by commas
    negations: tuple[str, ...]  # flags that turn a switch off again

    @property
    def long(self) -> str:
        return next(spelling for spelling in self.spellings if spelling.startswith("--"))

    @property
    def variable(self) -> str:
        return "PACELINE_" + self.long[2:].upper().replace("-", "_")

    def read(self, text: str, source: str) -> Any:
        try:
            return self.parse(text)
        except ValueError as expected:
            given = "" if self.is_secret else f", not {text!r}"
            raise SetupError(f"{source} must be {expected}{given}") from None


class _Join(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is None else f"{earlier},{values}")


def setting(
    spellings: str,
    metavar: str | None,
    parse: Callable[[str], Any],
    default: str | None,
    help: str,
    bare: str | None = None,
    is_secret: bool = False,
    is_repeatable: bool = False,
    negations: str = "",
) -> Any:
    """A dataclass field. `parse` raises ValueError with what it expected."""
    flag = Flag(
        tuple(spellings.split()),
        metavar,
        parse,
        default,
        help,
        bare,
        is_secret,
        is_repeatable,
        tuple(negations.split()),
    )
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
        elif flag.is_repeatable:
            options |= {"action": _Join}
        elif flag.bare is not None:
            options |= {"nargs": "?", "const": flag.bare}
        parser.add_argument(*flag.spellings, dest=name, help=text or argparse.SUPPRESS, **options)
        if flag.negations:
            options["const"] = "false"
            parser.add_argument(*flag.negations, dest=name, help=f"undo {flag.long}", **options)


def given_as_variables(settings: type, arguments: argparse.Namespace) -> dict[str, str]:
    """The flags on the command line, in the form that hands them on to a child process."""
    given = {flag.variable: getattr(arguments, name) for name, flag in flags_of(settings).items()}
    return {variable: text for variable, text in given.items() if text is not None}


def given_as_words(settings: type, arguments: argparse.Namespace) -> list[str]:
    """The same, to be typed again. Secrets are left out."""
    words: list[str] = []
    for name, flag in flags_of(settings).items():
        if (text := getattr(arguments, name)) is not None and not flag.is_secret:
            switches = flag.spellings if text == "true" else flag.negations
            words += [flag.spellings[0], text] if flag.metavar else [switches[0]]
    return words


def resolve(
    settings: type[_Settings], arguments: argparse.Namespace, environment: Mapping[str, str]
) -> _Settings:
    """A flag beats a variable, which beats the default. An empty variable counts as unset."""
    values = {}
    for name, flag in flags_of(settings).items():
        source, text = flag.long, getattr(arguments, name)
        if text is None:
            source, text = flag.variable, environment.get(flag.variable) or flag.default
        values[name] = None if text is None else flag.read(text, source)
    return settings(**values)
