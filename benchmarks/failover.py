"""Kills a real worker in the middle of a reply, and times the handover to another.

python -m benchmarks.failover -- -m MODEL [WORKER FLAGS]

Each reply, greedy or seeded, is compared with the one that an undisturbed worker writes. So is a
second undisturbed one, since with quantized weights the shapes of batches can tip a close choice.
"""

import argparse
import os
import signal
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import httpx2

from benchmarks.private_redis import tcp_redis
from common.host.naming import is_name_of
from paceline.bench.processes import PACELINE, running, serving

_SAMPLINGS = ({"temperature": 0}, {"temperature": 0.8, "seed": 7, "frequency_penalty": 0.3})
_TOPICS = ("a fox", "the tides", "a broken clock", "bread", "a night train")
_TOKENS, _TOKENS_BEFORE = 64, 16


class Handover(NamedTuple):
    claim_seconds: float  # from the signal until another worker has the request
    token_seconds: float  # and until that one has written a token
    is_same: bool


class Trial:
    def __init__(self, http: httpx2.Client, worker: list[str], stack: ExitStack) -> None:
        self._http, self._worker, self._stack = http, worker, stack
        self._pids: list[int] = []

    def run(self, body: dict[str, Any], number: signal.Signals) -> Handover:
        while len(self._pids) < 2:
            self._pids.append(self._stack.enter_context(running(self._worker, self._serves)).pid)
        undisturbed, request_id = self._text(body), uuid.uuid4().hex
        with ThreadPoolExecutor(1) as client:
            text = client.submit(self._text, body | {"request_id": request_id})
            first = self._wait(request_id, None, _TOKENS_BEFORE)["worker"]
            (pid,) = (pid for pid in self._pids if is_name_of(first, pid))
            self._pids.remove(pid)
            start = time.monotonic()
            os.kill(pid, number)
            written = self._wait(request_id, first, 0)["completion_tokens"]
            claimed = time.monotonic() - start
            self._wait(request_id, first, written + 1)
            return Handover(claimed, time.monotonic() - start, text.result() == undisturbed)

    def is_repeatable(self, body: dict[str, Any]) -> bool:
        return self._text(body) == self._text(body)

    def _serves(self, pid: int) -> bool:
        return any(is_name_of(slot["worker"], pid) for slot in self._http.get("/slots").json())

    def _text(self, body: dict[str, Any]) -> str:
        body = body | {"cache_prompt": False}  # or a repeat would be drafted from the first reply
        reply = self._http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return str(reply["choices"][0]["message"]["content"])

    def _wait(self, request_id: str, other_than: str | None, tokens: int) -> dict[str, Any]:
        while True:
            record: dict[str, Any] = self._http.get(f"/v1/requests/{request_id}").json()
            is_elsewhere = record.get("worker") not in (None, other_than)
            if is_elsewhere and record["completion_tokens"] >= tokens:
                return record
            if record.get("state") == "finished":
                raise SystemExit(f"the reply ended with no handover: {record}")
            time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the handover of a reply.")
    parser.add_argument("--prompts", type=int, choices=range(1, len(_TOPICS) + 1), default=3)
    parser.add_argument("flags", nargs="*", help="for the workers")
    arguments = parser.parse_args()
    bodies = [
        {"messages": [{"role": "user", "content": f"Write a story about {topic}."}]}
        | {"max_tokens": _TOKENS, "ignore_eos": True, **sampling}
        for topic in _TOPICS[: arguments.prompts]
        for sampling in _SAMPLINGS
    ]
    with ExitStack() as stack:
        redis = ["--redis-url", stack.enter_context(tcp_redis())]
        gateway = stack.enter_context(serving([*PACELINE, "gateway", *redis], "/livez"))
        http = httpx2.Client(base_url=gateway.url, timeout=600)
        trial = Trial(http, [*PACELINE, "worker", *redis, *arguments.flags], stack)
        for number in (signal.SIGKILL, signal.SIGTERM):
            claims, tokens, same = zip(*(trial.run(body, number) for body in bodies), strict=True)
            print(
                f"{number.name}: with another worker in {statistics.median(claims):.2f} s "
                f"(longest {max(claims):.2f}), next token in {statistics.median(tokens):.2f} s; "
                f"same text in {sum(same[::2])} greedy and {sum(same[1::2])} seeded "
                f"of {arguments.prompts} each"
            )
        print(f"no fault: same text in {sum(map(trial.is_repeatable, bodies))} of {len(bodies)}")


if __name__ == "__main__":
    main()
