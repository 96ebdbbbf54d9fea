"""Declares the settings of `rpc-server`, with the spellings of llama.cpp's own server."""

from dataclasses import dataclass

from paceline.settings import values
from paceline.settings.flags import setting, switch
from paceline.settings.model import thread_count


@dataclass(frozen=True)
class RpcServerSettings:
    """An RPC server."""

    # Its variable is not the gateway's, since opening the gateway must never open this too.
    host: str = setting(
        "--rpc-host --host -H",
        "HOST",
        values.not_empty,
        "the IPv4 address to listen on; whoever can reach it can run code on this machine",
        default="127.0.0.1",
    )
    port: int = setting(
        "--rpc-port --port -p", "PORT", values.port, "0 for any free one", default="50052"
    )
    devices: tuple[str, ...] | None = setting(
        "-dev -d --device",
        "A,B",
        values.devices,
        "the GPUs to serve, or none for the CPU; by default all, or the CPU if there are none",
    )
    threads: int | None = setting(
        "-t --threads", "N", thread_count, "CPU threads; by default the physical cores"
    )
    caches_tensors: bool = switch(
        "--rpc-cache --cache -c",
        "keep large tensors in the cache folder's rpc/, so that a client need not send them again",
    )
