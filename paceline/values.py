"""Reads settings' paths, devices, keys, addresses and sites. A `ValueError` says what would do."""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from gateway.config import SECRET
from paceline.flags import expand, not_empty, number, switch

_REDIS_PORT = 6379


def path(text: str) -> Path:
    return expand(not_empty(text))


def devices(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in not_empty(text).split(","))
    return () if [name.lower() for name in names] in (["none"], ["cpu"]) else names


def proportions(text: str) -> tuple[float, ...]:
    try:
        parts = tuple(number(float, 0)(part) for part in re.split("[,/]", text))
        if any(parts):
            return parts
    except ValueError:
        pass
    raise ValueError("proportions such as 3,1")


def secret(text: str) -> str:
    if not SECRET.fullmatch(text.strip()):
        raise ValueError("ASCII with no spaces, and not empty")
    return text.strip()


def secrets(text: str) -> tuple[str, ...]:
    return tuple(map(secret, text.strip().removesuffix(",").split(",")))


def shared_address(text: str) -> tuple[str | None, int] | None:
    """With no host, it is to be found. A variable may also say yes or no."""
    with suppress(ValueError):
        return (None, _REDIS_PORT) if text.lower() == "auto" or switch(text) else None
    with suppress(ValueError):
        bare = f":{text}" if text.isdecimal() else text
        is_bare_ipv6 = text.count(":") > 1 and "[" not in text
        address = urlsplit(f"//[{text}]" if is_bare_ipv6 else f"//{bare}")
        if text and address.port != 0 and not re.search(r"[\s/?#@]", text):
            return address.hostname, address.port or _REDIS_PORT
    raise ValueError("HOST, HOST:PORT or PORT")


def hosts(text: str) -> tuple[str, ...]:
    return tuple(_host(part) for part in re.split(r"[,\s]+", text) if part)


def _host(text: str) -> str:
    """The bare name, as it is compared with a Host header."""
    with suppress(ValueError):
        name = urlsplit(text if "://" in text else f"//{text}").hostname
        if name and (name == "*" or "*" not in name):
            return name.removesuffix(".").encode("idna").decode()
    raise ValueError("*, or names such as llm.example,gateway")


def origins(text: str) -> tuple[str, ...]:
    return tuple(_origin(part) for part in re.split(r"[,\s]+", text) if part)


def _origin(text: str) -> str:
    """As a browser writes it in the Origin header."""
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
