"""`up --share-redis`: where its Redis listens for other machines, and under which password.

    shared-redis.json   {"format": 1, "password": ...}

The password is kept in the cache folder, so that drafters can reconnect after a restart.
"""

import hashlib
import ipaddress
import os
import secrets
import shlex
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import psutil

from common.errors import SetupError
from paceline.settings.values import expand
from paceline.settings.worker import WorkerSettings

FORMAT = 1

# In order of preference. The last is Tailscale's range.
_LOCAL_NETWORKS = ("192.168.0.0/16", "10.0.0.0/8", "172.16.0.0/12", "100.64.0.0/10")
_VIRTUAL_INTERFACES = ("docker", "br-", "virbr", "vmnet", "vboxnet", "bridge", "lxc", "lxd", "cni")


class _PasswordFile(msgspec.Struct, frozen=True):
    format: int
    password: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{16,}\Z")]


@dataclass(frozen=True)
class Sharing:
    host: str  # to listen on
    shown_host: str  # for other machines to connect to
    port: int
    password: str
    draft: str  # the -m of the printed drafter command

    @property
    def redis_options(self) -> list[str]:
        """Arguments for redis-server. Only the password's hash shows in the process list. Admin
        commands are off, so that the password cannot make Redis write files or load a module."""
        digest = hashlib.sha256(self.password.encode()).hexdigest()
        user = ["default", "on", f"#{digest}", "~*", "&*", "+@all", "-@admin"]
        return ["--bind", self.host, "--port", str(self.port), "--user", *user]

    @property
    def drafter_line(self) -> str:
        host = f"[{self.shown_host}]" if ":" in self.shown_host else self.shown_host
        url = f"redis://:{self.password}@{host}:{self.port}"
        return shlex.join(["paceline", "drafter", "--redis-url", url, "-m", self.draft])


def share(host: str | None, port: int, cache: Path, settings: WorkerSettings) -> Sharing:
    if not (host := host or _local_address()):
        raise SetupError("found no address on a local network: give one, as in --share-redis HOST")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--share-redis cannot listen on {host}, port {port}: {error}") from None
    bound = str(address[0])
    if ipaddress.ip_address(bound).is_loopback and host not in ("localhost", bound):
        raise SetupError(f"--share-redis: {host} is {bound} here, which no other machine reaches")
    is_everywhere = ipaddress.ip_address(bound).is_unspecified
    shown = (_local_address() or socket.gethostname()) if is_everywhere else host
    draft = settings.draft_reference or "auto"
    if draft == "auto" or draft.startswith("http"):  # a URL may hold a signature
        draft = "DRAFT.gguf"
    if (file := expand(draft)).exists():  # the other machine has it in another place
        draft = file.name
    return Sharing(bound, shown, port, password_in(cache), draft)


def _local_address() -> str | None:
    states = psutil.net_if_stats()
    candidates = [
        (name.startswith(_VIRTUAL_INTERFACES), rank, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in states and states[name].isup
        for rank, network in enumerate(_LOCAL_NETWORKS)
        if ipaddress.ip_address(each.address) in ipaddress.ip_network(network)
    ]
    return min(candidates)[-1] if candidates else None


def password_in(cache: Path) -> str:
    """Reads the password from the cache folder, and generates it the first time."""
    path, private = cache / "shared-redis.json", partial(os.open, mode=0o600)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(path, "xb", opener=private) as file:
            file.write(msgspec.json.encode(_PasswordFile(FORMAT, secrets.token_hex(16))))
        stored = msgspec.json.decode(path.read_bytes(), type=_PasswordFile)
    except OSError as error:
        raise SetupError(f"cannot keep Redis's password in {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is damaged; delete it for a new password: {error}") from None
    if stored.format != FORMAT:
        raise SetupError(f"{path} is of a newer release; delete it for a new password")
    return stored.password
