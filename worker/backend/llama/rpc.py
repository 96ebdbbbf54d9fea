"""This process's connections to llama.cpp RPC servers, whose devices it uses as GPUs.

llama.cpp's client waits without end for a server that has another client, and aborts when one
goes away. So each server is first greeted under a deadline, and a lost one ends the process with
a line that names it.
"""

import ctypes
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import psutil

from common.errors import SetupError
from common.model_file.vocabulary import start_backends, take_llama_error
from worker.backend.llama import ggml

# llama.cpp ignores the last number, but that changes with ggml's list of operations.
VERSION = (10, 0, 2)
PREFIX = "RPC"

_ANSWER_SECONDS = 5.0
_WATCH_SECONDS = 1.0
# The command, the size of its body, and no transport but TCP. The answer has a size and a version.
_HELLO = struct.pack("<BQ24x", 14, 24)
_ANSWER = struct.Struct("<Q3B")
_MAX_ANSWER_BYTES = 1024
_LOST = b"Remote RPC server crashed"  # in the message that llama.cpp aborts with
# llama.cpp's switches that are on while there are servers, less those that the user has set.
_SWITCHES = {
    # Under -sm tensor, a server would listen for its peers on every address of its machine,
    # whatever its --host, and wait for them without end. Their sums go through this process.
    "GGML_RPC_NO_COMM",
    # A remote device claims every operation, but only some GPUs have attention over K/V rows.
    "LLAMA_KV_ROWS_DISABLE",
} - os.environ.keys()

log = logging.getLogger(__name__)


class ServerError(SetupError):
    """A server cannot be used. Only the log has its address, since it lets anyone in."""

    def without_folders(self) -> str:
        return "an RPC server cannot be used, and its log says why"


class _Server(NamedTuple):
    address: tuple[str, int]
    devices: list[int]
    # llama.cpp hangs up whenever nothing of its own uses a server, and another client could then
    # take it. This backend keeps the connection open.
    backend: int


_servers: dict[str, _Server] = {}
_loss_handlers: list[Callable[[str], None]] = []
_aborting = threading.Lock()


def connect(endpoints: Sequence[str] | None) -> None:
    """Makes these the process's servers, and hangs up on any others. Each is `HOST:PORT`."""
    endpoints = endpoints or ()
    for endpoint in _servers.keys() - endpoints:
        ggml.free_backend(_servers.pop(endpoint).backend)
    for endpoint in endpoints:
        _servers[endpoint] = _servers.pop(endpoint) if endpoint in _servers else _open(endpoint)
    for name in _SWITCHES:
        if endpoints:
            os.putenv(name, "1")
        else:
            os.unsetenv(name)


def devices() -> dict[str, int]:
    """Each remote device's handle, by name. They count from RPC0, in the order of the servers."""
    handles = (handle for server in _servers.values() for handle in server.devices)
    return {f"{PREFIX}{number}": handle for number, handle in enumerate(handles)}


def is_remote(device: str) -> bool:
    return device.upper().startswith(PREFIX)


def watch(on_loss: Callable[[str], None] | None = None) -> None:
    """Keeps asking the servers for their memory, so that an idle process notices a lost one too.
    `on_loss` then gets a cause that anyone may read, before the process ends."""

    def ask() -> None:
        while True:
            for server in list(_servers.values()):
                ggml.properties(server.devices[0])
            time.sleep(_WATCH_SECONDS)

    if _servers:
        _loss_handlers.extend([on_loss] if on_loss else [])
        threading.Thread(target=ask, daemon=True).start()


def function(name: str, result: Any, *parameters: Any) -> Any:
    """Binds a function of the RPC backend."""
    start_backends()
    if not (registry := ggml.registry_named(PREFIX.encode())):
        raise SetupError("llama.cpp was built without RPC: build it again with -DGGML_RPC=ON")
    return ctypes.CFUNCTYPE(result, *parameters)(ggml.registry_function(registry, name.encode()))


def _open(endpoint: str) -> _Server:
    add_server = function("ggml_backend_rpc_add_server", ctypes.c_void_p, ctypes.c_char_p)
    address = _greet(endpoint)
    ggml.set_abort_callback(_on_abort)
    opened = Future[_Server | None]()

    def attach() -> None:
        registry = add_server(endpoint.encode())
        count = ggml.registry_size(registry) if registry else 0
        handles = [ggml.registry_device(registry, index) for index in range(count)]
        backend = handles and ggml.open_backend(handles[0], None)
        opened.set_result(_Server(address, handles, backend) if backend else None)

    # Another client may have come since the greeting, and llama.cpp would wait until it leaves.
    threading.Thread(target=attach, daemon=True).start()
    try:
        server = opened.result(_ANSWER_SECONDS)
    except TimeoutError:
        raise _busy(endpoint) from None
    if server is None:
        raise ServerError(f"cannot use the RPC server {endpoint}: {take_llama_error()}")
    return server


def _greet(endpoint: str) -> tuple[str, int]:
    """Checks that a server is there, is free and has this version. Returns its address."""
    host, _, port = endpoint.rpartition(":")
    with socket.socket(socket.AF_INET) as connection:  # llama.cpp has no IPv6
        connection.settimeout(_ANSWER_SECONDS)
        try:
            connection.connect((host, int(port)))
            address: tuple[str, int] = connection.getpeername()
        except TimeoutError:  # also from a busy server, once its backlog is full
            raise _busy(endpoint, " cannot be reached, or") from None
        except OSError as error:
            raise ServerError(
                f"cannot reach the RPC server {endpoint}: {error.strerror}; "
                "is `paceline rpc-server` running there?"
            ) from None
        try:
            version = _exchange_hello(connection)
        except TimeoutError:
            raise _busy(endpoint) from None
    if version != VERSION:
        has = f"has version {_dotted(version)}, not" if version else "does not speak"
        raise ServerError(
            f"the RPC server {endpoint} {has} version {_dotted(VERSION)} of llama.cpp's protocol: "
            "run this release's `paceline rpc-server` there"
        )
    return address


def _exchange_hello(connection: socket.socket) -> tuple[int, ...] | None:
    """Returns the server's version, or None if it hangs up or answers in another protocol."""
    try:
        connection.sendall(_HELLO)
        with connection.makefile("rb") as stream:
            size, *version = _ANSWER.unpack(stream.read(_ANSWER.size))
            if not len(version) <= size <= _MAX_ANSWER_BYTES:
                return None
            stream.read(size - len(version))  # or closing would reset the connection
    except (ConnectionError, struct.error):
        return None
    return tuple(version)


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _busy(endpoint: str, other_cause: str = "") -> SetupError:
    return ServerError(
        f"the RPC server {endpoint} gave no answer in {_ANSWER_SECONDS:g} s: it{other_cause} is "
        "busy with another client, as it serves one at a time"
    )


def _report_abort(message: bytes) -> None:
    """Runs just before ggml aborts the process, on the thread that failed."""
    _aborting.acquire()  # never released, so that two lost servers are reported once
    if _LOST not in message:
        log.error("llama.cpp aborts: %s", message.decode(errors="replace"))
        return
    try:
        connections = psutil.Process().net_connections("tcp4")
        alive = {each.raddr for each in connections if each.status == psutil.CONN_ESTABLISHED}
        lost = [endpoint for endpoint, server in _servers.items() if server.address not in alive]
        log.error("the RPC server %s has died or hung up", " or ".join(lost or _servers))
        for handler in _loss_handlers:
            handler("it lost an RPC server")
    finally:
        os._exit(1)


_on_abort = ggml.AbortCallback(_report_abort)
