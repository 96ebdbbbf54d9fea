"""Starts a Redis for a benchmark."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.bench.processes import free_port, running
from paceline.up.redis_server import private_redis_command


@contextmanager
def private_redis(*options: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "redis.sock"
        with running([*private_redis_command(path), *options], lambda _: path.exists()):
            yield f"unix://{path}"


@contextmanager
def tcp_redis(*options: str) -> Iterator[str]:
    port = free_port()
    with private_redis("--bind", "127.0.0.1", "--port", str(port), *options):
        yield f"redis://127.0.0.1:{port}"
