"""Declares a setting once, and derives its flag, variable, default and help from that."""

import dataclasses
import os
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from common.errors import SetupError
from paceline.settings.values import boolean

_Settings = TypeVar("_Settings")


@dataclasses.dataclass(frozen=True)
class Flag:
    names: str  # its spellings, separated by spaces; the first long one names its variable
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]  # raises ValueError with what it expected
    help: str  # empty for a hidden flag
    default: str | None = None
    bare: str | None = None  # the value that the flag has when none follows it
    is_secret: bool = False
    is_repeatable: bool = False  # its values are joined by commas
    negations: tuple[str, ...] = ()  # flags that turn a switch off again

    @property
    def spellings(self) -> tuple[str, ...]:
        return tuple(self.names.split())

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


class _Join(Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is None else f"{earlier},{values}")


def setting(*arguments: Any, **options: Any) -> Any:
    """Declares a setting, as a dataclass field. It takes the arguments of `Flag`."""
    flag = Flag(*arguments, **options)
    return dataclasses.field(metadata={"flag": flag}, repr=not flag.is_secret)


def switch(names: str, help: str, negations: str = "") -> Any:
    """Declares a setting that takes no value, and is off by default."""
    return setting(names, None, boolean, help, "false", negations=tuple(negations.split()))


def flags_of(settings: Any) -> dict[str, Flag]:
    return {field.name: field.metadata["flag"] for field in dataclasses.fields(settings)}


def add_flags(parser: ArgumentParser, settings: type) -> None:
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
        parser.add_argument(*flag.spellings, dest=name, help=text or SUPPRESS, **options)
        if flag.negations:
            options["const"] = "false"
            parser.add_argument(*flag.negations, dest=name, help=f"undo {flag.long}", **options)


def given_as_variables(settings: type, arguments: Namespace) -> dict[str, str]:
    """The flags on the command line, as environment variables for a child process."""
    given = {flag.variable: getattr(arguments, name) for name, flag in flags_of(settings).items()}
    return {variable: text for variable, text in given.items() if text is not None}


def given_as_words(settings: type, arguments: Namespace) -> list[str]:
    """The flags on the command line, as words for another one. Secrets are left out."""
    words: list[str] = []
    for name, flag in flags_of(settings).items():
        if (text := getattr(arguments, name)) is not None and not flag.is_secret:
            switches = flag.spellings if text == "true" else flag.negations
            words += [flag.spellings[0], text] if flag.metavar else [switches[0]]
    return words


def bad_values(settings: type, arguments: Namespace) -> list[str]:
    """The problem with each flag on the command line whose value cannot be read."""
    problems = []
    for name, flag in flags_of(settings).items():
        try:
            if (text := getattr(arguments, name)) is not None:
                flag.read(text, flag.long)
        except SetupError as error:
            problems.append(str(error))
    return problems


def from_variables(
    settings: type[_Settings], environment: Mapping[str, str] = os.environ
) -> _Settings:
    return resolve(settings, Namespace(**dict.fromkeys(flags_of(settings))), environment)


def resolve(
    settings: type[_Settings], arguments: Namespace, environment: Mapping[str, str] = os.environ
) -> _Settings:
    """Reads a group of settings. A flag overrides a non-empty variable, and that the default."""
    values = {}
    for name, flag in flags_of(settings).items():
        source, text = flag.long, getattr(arguments, name)
        if text is None:
            source, text = flag.variable, environment.get(flag.variable) or flag.default
        values[name] = None if text is None else flag.read(text, source)
    return settings(**values)
