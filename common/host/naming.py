"""A worker's name: HOST-PID-RANDOM. The random part keeps a restarted worker from taking over the
leases of its predecessor, which in a container has the same host name and process id."""

import os
import re
import secrets
import socket


def new_name() -> str:
    return _stem(os.getpid()) + secrets.token_hex(3)


def is_name_of(name: str, pid: int) -> bool:
    return name.startswith(_stem(pid))


def is_on_this_host(name: str) -> bool:
    return name.rsplit("-", 2)[0] == _host()


def _stem(pid: int) -> str:
    return f"{_host()}-{pid}-"


def _host() -> str:
    return re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname())
