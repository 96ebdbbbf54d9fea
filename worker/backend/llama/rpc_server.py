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
from typing import NoReturn

import psutil

from common.errors import SetupError
from common.model_file.vocabulary import take_llama_error
from worker.backend.llama import devices, rpc
from worker.backend.llama.zero_pages import cleared_lazily

_POLL_SECONDS = 0.01

log = logging.getLogger(__name__)


def serve(
    host: str, port: int, names: Sequence[str] | None, threads: int, cache: Path | None
) -> NoReturn:
    """Serves the named GPUs, or all for None, or else the CPU. With a `cache` folder, large
    tensors are kept there, and a client need not send them again."""
    start = rpc.function(
        "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    served = devices.select(names) or {devices.HOST: devices.cpu()}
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
        if port := _wait_until_listening(server):
            log.info("serving %s, listening on %s:%d", ", ".join(served), address, port)
        server.join()
    raise SetupError(f"the RPC server has stopped: {take_llama_error()}")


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


def _wait_until_listening(server: threading.Thread) -> int | None:
    """Returns the port that llama.cpp listens on, which it does not report, or None if it fails."""
    while server.is_alive():
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.status == psutil.CONN_LISTEN:
                return int(connection.laddr[1])
        server.join(_POLL_SECONDS)
    return None
