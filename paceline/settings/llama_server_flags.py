"""Handles llama-server's flags that are not settings here, and its other spellings of flags."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

import msgspec

from paceline.settings.values import choice, number

# These are accepted and ignored, since Paceline always does what they ask for.
ALWAYS_ON = (
    *("--jinja", "--metrics", "--slots", "--no-context-shift", "--spec-default"),
    *("-cb", "--cont-batching", "-kvu", "--kv-unified"),
    *("--warmup", "--prefill-assistant", "--ui", "--webui"),
)
# A gateway accepts and ignores these settings of a worker, as earlier releases did.
IGNORED_BY_GATEWAYS = ("--swa-full",)
# A gateway and a drafter accept and ignore these settings of a projector. The flags take a value.
PROJECTOR_SWITCHES = ("--no-mmproj", "--no-mmproj-auto", "--mmproj-offload", "--no-mmproj-offload")
PROJECTOR_FLAGS = ("--image-min-tokens", "--image-max-tokens")


def normalize_spellings(words: list[str]) -> list[str]:
    """Rewrites `--top_k` as `--top-k`, and the older `--lora-scaled FILE SCALE` as FILE:SCALE."""
    result: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        if result[-2:-1] == ["--lora-scaled"] and re.fullmatch(r"-?[\d.]+", word):
            result[-1] += f":{word}"
        else:
            result.append(name.replace("_", "-") + equals + value if name[:2] == "--" else word)
    return result


def is_flag(word: str) -> bool:
    """Whether a word is a flag, and not a value such as -1."""
    return bool(re.match("--?[a-zA-Z]", word))


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    instead: str
    flags: str = ""
    harmless: str = ""
    harmless_switches: str = ""
    off_at: dict[str, float] = {}


@cache
def _groups() -> dict[str, _Group]:
    """Maps each flag that is not a setting to its group."""
    text = (resources.files(__package__) / "unsupported_flags.toml").read_bytes()
    groups = msgspec.toml.decode(text, type=dict[str, list[_Group]])["group"]
    return {
        flag: group
        for group in groups
        for flag in f"{group.flags} {group.harmless} {group.harmless_switches}".split()
    }


def alternatives() -> dict[str, str]:
    """Maps each flag that is not a setting to its nearest alternative."""
    return {flag: group.instead for flag, group in _groups().items()}


def _load_mode(mode: str) -> list[str]:
    modes = {"auto": "--mmap", "mmap": "--mmap", "none": "--no-mmap", "dio": "--no-mmap"}
    modes |= {"mlock": "--no-mmap --mlock", "mmap+mlock": "--mmap --mlock"}
    return modes[choice(*modes)(mode)].split()


def _dense_layers_on_cpu(count: str) -> list[str]:
    layers = "|".join(map(str, range(number(int, 0, 1000)(count))))
    return ["-ot", rf"blk\.({layers})\.ffn_(up|down|gate)\.=CPU"] if layers else []


def _verbosity(level: str) -> list[str]:
    return ["-v"] if number(int, -1, 2**31)(level) > 3 else []  # 3 is its default


def _timeout(seconds: str) -> list[str]:
    """llama-server's users write 0 or -1 for no limit."""
    longest = 10**7
    wanted = number(int, -1, 2**31)(seconds)
    return ["--read-timeout", str(wanted if 0 < wanted < longest else longest)]


# Flags that have an equivalent here: the words for a switch, or a function of the flag's value.
_EQUIVALENTS: dict[str, list[str] | Callable[[str], list[str]]] = {
    "-lm --load-mode": _load_mode,
    "-dio --direct-io": ["--no-mmap"],
    "-dr --docker-repo": lambda name: ["-m", f"oci://{name}"],
    "-ncffn --n-cpu-ffn": _dense_layers_on_cpu,
    "-lv --verbosity --log-verbosity": _verbosity,
    "--log-jsonl": ["--log-format", "json"],
    "--no-log-jsonl": ["--log-format", "text"],
    "-to --timeout": _timeout,
    "--usage": ["--help"],
}
EQUIVALENTS = {flag: each for flags, each in _EQUIVALENTS.items() for flag in flags.split()}


@dataclass
class Translation:
    """A command line without llama-server's own flags, and what must be said of them."""

    words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def translate(words: list[str], own: Container[str] = ()) -> Translation:
    """Replaces the flags that have an equivalent, and takes out the harmless and the lacking.
    `own` are the command's flags, some of which other commands lack."""
    result, pending = Translation(), words[::-1]
    while pending:
        flag, equals, value = (word := pending.pop()).partition("=")
        if flag in own or not (group := _groups().get(flag)):
            result.words.append(word)
            continue
        equivalent = EQUIVALENTS.get(flag)
        is_switch = isinstance(equivalent, list) or flag in group.harmless_switches.split()
        if pending and not (equals or is_switch or is_flag(pending[-1])):
            value = pending.pop()
        if equivalent is not None:
            try:
                result.words += equivalent(value) if callable(equivalent) else equivalent
            except ValueError as expected:
                result.problems.append(f"{flag} must be {expected}, not {value!r}")
        elif flag in group.flags.split() and not _is_off(value, group.off_at.get(flag)):
            lack = f"{flag} is a flag of llama-server that Paceline lacks"
            result.problems.append(f"{lack}: {group.instead}")
        else:
            result.notes.append(f"llama-server's {flag} is ignored: {group.instead}")
    return result


def _is_off(value: str, off: float | None) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d*)?", value)) and float(value) == off
