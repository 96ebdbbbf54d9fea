"""Serves this machine's devices with llama.cpp's RPC server, to one client at a time."""

import ctypes
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NoReturn

import psutil

from common.errors import SetupError
from common.host.memory import available_bytes
from common.model_file.vocabulary import log_llama_errors, take_llama_error
from worker.backend.llama import devices, rpc
from worker.backend.llama.zero_pages import cleared_lazily

_POLL_SECONDS, _LOG_SECONDS = 0.01, 1.0
# A client whose machine has vanished is dropped after a minute. It would keep the server for ever.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

log = logging.getLogger(__name__)


def serve(
    host: str, port: int, names: Sequence[str] | None, threads: int, cache: Path | None
) -> NoReturn:
    """Serves the named GPUs, or all for None, or else the CPU. With a `cache` folder, large
    tensors are kept there, and a client need not send them again."""
    start = rpc.function(
        "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    served = devices.select(names) or {devices.HOST: _honest_cpu()}
    address = _bindable_address(host, port)
    arguments = (
        f"{address}:{port}".encode(),
        cache and os.fsencode(_made(cache)),
        threads,
        len(served),
        (ctypes.c_void_p * len(served))(*served.values()),
    )
    _warn_of_access(address)
    server = threading.Thread(target=start, args=arguments, daemon=True)
    with cleared_lazily():
        server.start()
        if listener := _wait_until_listening(server):
            with listener:
                _keep_alive(listener)
                address, port = listener.getsockname()
            log.info("serving %s, listening on %s:%d", ", ".join(served), address, port)
        while server.is_alive():
            log_llama_errors()
            server.join(_LOG_SECONDS)
    raise SetupError(f"the RPC server has stopped: {take_llama_error()}")


def _report_memory(_device: int, free: Any, total: Any) -> None:
    free[0], total[0] = max(available_bytes(), 0), psutil.virtual_memory().total


_memory_callback = ctypes.CFUNCTYPE(None, c_void_p, *[ctypes.POINTER(c_size_t)] * 2)(_report_memory)


def _honest_cpu() -> int:
    """The CPU device, made to report the memory that is available. ggml's reports all of it as
    free, and a client would fit a model to that."""
    cpu = devices.cpu()
    # A device starts with its functions: for the name, the description, and then the memory.
    (c_void_p * 3).from_address(cpu)[2] = ctypes.cast(_memory_callback, c_void_p)
    return cpu


def _bindable_address(host: str, port: int) -> str:
    """Resolves the host and tries the port, since llama.cpp takes no name and gives no cause."""
    try:
        with socket.socket(socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
            return str(trial.getsockname()[0])
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port} with IPv4: {error.strerror}") from None


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {folder}: {error.strerror}") from None
    return folder


def _warn_of_access(address: str) -> None:
    is_local = ipaddress.ip_address(address).is_loopback
    log.warning(
        "the RPC protocol has no authentication or encryption: %s can run code as this user",
        "any program on this machine" if is_local else f"ANYONE WHO CAN REACH {address}",
    )


def _wait_until_listening(server: threading.Thread) -> socket.socket | None:
    """Returns a copy of the socket that llama.cpp listens on, or None if it fails to."""
    while server.is_alive():
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.status == psutil.CONN_LISTEN:
                return socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM)
        server.join(_POLL_SECONDS)
    return None


def _keep_alive(listener: socket.socket) -> None:
    """Turns on TCP's probes of a silent peer. Accepted connections inherit them."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEPALIVE.keys() & vars(socket).keys():  # macOS lacks the first
        listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
