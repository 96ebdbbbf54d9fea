"""Races servers at embedding 1,000 passages from 8 clients.

python -m benchmarks.embeddings 'paceline=paceline up -m MODEL' 'llama-server=llama-server ...'

Each command gets `--port`. The servers take turns at parts of the passages, so that a busy host
slows them alike. CPU time is that of all of a server's processes, Redis included.
"""

import base64
import http.client
import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pydoc_data.topics import topics

import numpy as np
import psutil

from benchmarks.servers import parser_with_servers, serving_all
from paceline.bench.processes import Server

_TURNS = 5


@dataclass
class Tally:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    tokens: int = 0
    vectors: list[bytes] = field(default_factory=list)


def passages(count: int) -> list[str]:
    """Cuts runs of 30 to 90 words from Python's language reference, as long as MS MARCO's."""
    words = re.findall(r"[A-Za-z][\w']*[,.]?", " ".join(topics.values()))
    pick = random.Random(0).randrange
    starts = [pick(len(words) - 90) for _ in range(count)]
    return [" ".join(words[start : start + pick(30, 91)]) for start in starts]


def cpu_seconds(server: Server) -> float:
    parent = psutil.Process(server.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children(recursive=True)))


def embed(server: Server, texts: list[str], size: int, clients: int, tally: Tally) -> None:
    own = threading.local()

    def request(start: int) -> bytes:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        body = json.dumps({"input": texts[start : start + size], "encoding_format": "base64"})
        own.connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        response = own.connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{server.url} answered {response.status}: {response.read()}")
        return bytes(response.read())

    started_at, cpu_before = time.perf_counter(), cpu_seconds(server)
    with ThreadPoolExecutor(clients) as pool:
        bodies = list(pool.map(request, range(0, len(texts), size)))
    tally.seconds += time.perf_counter() - started_at
    tally.cpu_seconds += cpu_seconds(server) - cpu_before
    for reply in map(json.loads, bodies):
        tally.tokens += reply["usage"]["prompt_tokens"]
        tally.vectors += [base64.b64decode(entry["embedding"]) for entry in reply["data"]]


def report(size: int, tallies: dict[str, Tally]) -> None:
    """Also gives each server's least cosine similarity to the first one's vectors."""
    first = None
    for name, tally in tallies.items():
        vectors = np.stack([np.frombuffer(vector, "<f4") for vector in tally.vectors])
        first = vectors if first is None else first
        print(
            f"{size:>3} a request  {name:<16} {len(vectors) / tally.seconds:7.1f} passages/s  "
            f"{1000 * tally.cpu_seconds / len(vectors):6.2f} CPU-ms each  {tally.tokens} tokens  "
            f"cosine {(vectors * first).sum(axis=1).min():.5f}",
            flush=True,
        )


def main() -> None:
    parser = parser_with_servers(__doc__)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 25], help="passages a request")
    options = parser.parse_args()
    texts, part = passages(options.passages), -(-options.passages // _TURNS)
    with serving_all(options.servers) as servers:
        for server in servers.values():
            embed(server, [f"Warm up {text}" for text in texts[:8]], 1, options.clients, Tally())
        for size in options.sizes:
            tallies = {name: Tally() for name in servers}
            for start in range(0, len(texts), part):
                for name, server in servers.items():
                    embed(server, texts[start : start + part], size, options.clients, tallies[name])
            report(size, tallies)


if __name__ == "__main__":
    main()
