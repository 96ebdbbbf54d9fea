"""Parsers for settings' values. Each raises a `ValueError` that says what it expected."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from gateway.config import SECRET

_Value = TypeVar("_Value")
_Number = TypeVar("_Number", int, float)

_YES, _NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_REDIS_PORT = 6379


def number(kind: type[_Number], least: float, most: float = math.inf) -> Callable[[str], _Number]:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"

    def parse(text: str) -> _Number:
        with suppress(ValueError):
            value = kind(text)
            if least <= value <= most and value != math.inf:
                return value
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


def boolean(text: str) -> bool:
    return choice(*_YES, *_NO)(text) in _YES


def not_empty(text: str) -> str:
    if not text.strip():
        raise ValueError("some text")
    return text


def expand(text: str) -> Path:
    """Expands `~` as a shell does. An unknown `~name` is kept, where `Path` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


count = number(int, 0, 2**31 - 1)
size = number(int, 1, 2**31 - 1)
fraction = number(float, 0, 1)
port = number(int, 0, 65535)
seconds = number(float, 0, 10**7)


def path(text: str) -> Path:
    return expand(not_empty(text))


def devices(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in not_empty(text).split(","))
    return () if [name.lower() for name in names] in (["none"], ["cpu"]) else names


def endpoints(text: str) -> tuple[str, ...]:
    """Parses RPC servers' addresses. llama.cpp has no IPv6."""
    found = [re.fullmatch(r"([\w.-]+):(\d+)", part.strip()) for part in text.split(",")]
    with suppress(ValueError):
        if len(pairs := [each.groups() for each in found if each]) == len(found):
            hosts = (host.lower().encode("idna").decode() for host, _ in pairs)
            ports = (number(int, 1, 65535)(digits) for _, digits in pairs)
            return tuple(dict.fromkeys(map("{}:{}".format, hosts, ports)))
    raise ValueError("HOST:PORT,... with names or IPv4 addresses, such as 10.0.0.2:50052")


def proportions(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        parts = tuple(number(float, 0)(part) for part in re.split("[,/]", text))
        if any(parts):
            return parts
    raise ValueError("proportions such as 3,1")


def paths(text: str) -> tuple[Path, ...]:
    """Splits at commas, unless the whole text names a file."""
    return (path(text),) if os.path.lexists(path(text)) else tuple(map(path, text.split(",")))


def scaled_paths(text: str) -> tuple[tuple[Path, float], ...]:
    with suppress(ValueError):
        pairs = (part.rpartition(":") for part in text.split(","))
        return tuple((path(name), number(float, -100, 100)(scale)) for name, _, scale in pairs)
    raise ValueError("FILE:SCALE")


def overrides(text: str) -> tuple[tuple[str, str], ...]:
    pairs = re.findall(r"([^=]+)=(\w+)(?:,|$)", text)  # a pattern may have commas in it
    with suppress(re.error):
        if ",".join(map("=".join, pairs)) == text and all(re.compile(each) for each, _ in pairs):
            return tuple(pairs)
    raise ValueError("PATTERN=DEVICE, such as exps=CPU")


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        return msgspec.json.decode(text, type=dict[str, Any])
    raise ValueError("a JSON object")


def host_secrets(text: str) -> dict[str, str]:
    pairs = [part.strip().partition("=") for part in text.split(",")]
    if not all(host and SECRET.fullmatch(token) for host, _, token in pairs):
        raise ValueError("HOST=TOKEN or HOST=USER:PASSWORD")
    return {re.sub(r"^\w+://|:443$|/$", "", host.lower()): token for host, _, token in pairs}


def secret(text: str) -> str:
    if not SECRET.fullmatch(text.strip()):
        raise ValueError("ASCII with no spaces, and not empty")
    return text.strip()


def secrets(text: str) -> tuple[str, ...]:
    return tuple(map(secret, text.strip().removesuffix(",").split(",")))


def shared_address(text: str) -> tuple[str | None, int] | None:
    """Parses --share-redis: an address or a boolean. A host of None is detected later."""
    with suppress(ValueError):
        return (None, _REDIS_PORT) if text.lower() == "auto" or boolean(text) else None
    with suppress(ValueError):
        bare = f":{text}" if text.isdecimal() else text
        is_bare_ipv6 = text.count(":") > 1 and "[" not in text
        address = urlsplit(f"//[{text}]" if is_bare_ipv6 else f"//{bare}")
        if text and address.port != 0 and not re.search(r"[\s/?#@]", text):
            return address.hostname, address.port or _REDIS_PORT
    raise ValueError("HOST, HOST:PORT or PORT")


def base_url(text: str) -> str:
    """A server's URL, from HOST:PORT or from an OpenAI base URL that ends in /v1."""
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")


def hosts(text: str) -> tuple[str, ...]:
    return tuple(_host(part) for part in re.split(r"[,\s]+", text) if part)


def _host(text: str) -> str:
    """Reduces a name or a URL to the form that a Host header is compared in."""
    with suppress(ValueError):
        name = urlsplit(text if "://" in text else f"//{text}").hostname
        if name and (name == "*" or "*" not in name):
            return name.removesuffix(".").encode("idna").decode()
    raise ValueError("*, or names such as llm.example,gateway")


def origins(text: str) -> tuple[str, ...]:
    return tuple(_origin(part) for part in re.split(r"[,\s]+", text) if part)


def _origin(text: str) -> str:
    """Normalizes an origin to what a browser sends in the Origin header."""
    with suppress(ValueError):
        url = urlsplit(text.lower())
        if url.scheme and url.hostname and url.path in ("", "/") and not re.search("[*@?#]", text):
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            is_default = url.port in (None, {"http": 80, "https": 443}.get(url.scheme))
            port = "" if is_default else f":{url.port}"
            return f"{url.scheme}://{host.encode('idna').decode()}{port}"
    if text != "*":
        raise ValueError("*, or origins such as https://chat.example,http://localhost:3000")
    return text
