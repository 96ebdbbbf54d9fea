"""What the prompt cache saves, and how smooth a stream stays, with real models.

python -m benchmarks.caching shared-prefix --peer 'llama-server -m MODEL' -- [FLAGS OF UP]

Prompts are made of words that take a token each, and each round has new prompts.
"""

import argparse
import random
import shlex
import statistics
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import httpx2

from paceline.bench.client import Server
from paceline.bench.processes import PACELINE, serving

_WORDS = (
    "the a old new small green house river stone road tree light night water city field door "
    "holds finds makes leaves takes needs under over near beside with from and of every some"
)
_STORY = [{"role": "user", "content": "Write a long story about a lighthouse."}]

Messages = list[dict[str, str]]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    completion_tokens: int
    evaluated: int
    seconds: float


class Bench:
    def __init__(self, flags: Sequence[str], peer: str | None, rounds: int) -> None:
        self._flags, self._peer, self._rounds = flags, peer, range(rounds)
        self._random = random.Random(0)

    def shared_prefix(self) -> None:
        with ExitStack() as stack, ThreadPoolExecutor(4) as clients:
            urls = {"paceline": stack.enter_context(self._up())}
            if self._peer:
                urls["peer"] = stack.enter_context(serving(shlex.split(self._peer))).url
            for number in self._rounds:
                system = self._message("system", 600)
                prompts = [[system, self._message("user", 12)] for _ in range(4)]
                for name in sorted(urls, reverse=bool(number % 2)):
                    replies = list(clients.map(_chat, [urls[name]] * 4, prompts))
                    print(
                        f"{name}: last first token after {max(r.seconds for r in replies):.1f} s, "
                        f"{sum(r.evaluated for r in replies)} of "
                        f"{sum(r.prompt_tokens for r in replies)} tokens evaluated"
                    )

    def turns(self) -> None:
        history: Messages = []
        with self._up() as url:
            *_, before, last = [self._turn(url, history) for _ in range(5)]
        new = last.prompt_tokens - before.prompt_tokens - before.completion_tokens
        print(f"turn five: {last.prompt_tokens} tokens, {new} new, {last.evaluated} evaluated")

    def routing(self) -> None:
        """Measures reuse across three workers. Three requests run at a time, so slots are free."""
        with self._up("--workers", "3", "-t", "1") as url, ThreadPoolExecutor(3) as clients:
            while len({slot["worker"] for slot in httpx2.get(f"{url}/slots").json()}) < 3:
                time.sleep(0.2)
            histories: list[Messages] = [[] for _ in range(12)]
            turns = []
            for _ in range(5):
                order = self._random.sample(range(12), 12)
                replies = clients.map(self._turn, [url] * 12, [histories[n] for n in order])
                turns.append(dict(zip(order, replies, strict=True)))
        # A reply's last token is never evaluated.
        earlier = (reply for turn in turns[:-1] for reply in turn.values())
        reusable = sum(r.prompt_tokens + r.completion_tokens - 1 for r in earlier)
        reused = sum(r.prompt_tokens - r.evaluated for turn in turns[1:] for r in turn.values())
        print(f"{reused} of {reusable} reusable tokens reused: {reused / reusable:.1%}")

    def smoothness(self) -> None:
        """Measures a stream's gaps during a prefill, in steps of a server that drafts nothing."""
        with self._up("--speculate", "off") as plain_url, self._up() as url:
            for _ in self._rounds:
                prompt = [self._message("user", 1970)]
                alone = Server(plain_url, None).time_reply(_body(prompt, 24, cache_prompt=False))
                step = statistics.median(alone.gaps)
                beside, gaps = _prefill_beside_a_stream(url, prompt)
                print(
                    f"{beside.prompt_tokens} tokens: {alone.first_token_seconds:.1f} s alone, "
                    f"{beside.seconds / alone.first_token_seconds:.2f}x beside a stream; "
                    f"plain step {1000 * step:.0f} ms, "
                    f"gaps of {statistics.median(gaps) / step:.1f} at the median "
                    f"and {max(gaps) / step:.1f} at most"
                )

    def chunk_reuse(self) -> None:
        roles = ("user", "assistant") * 6 + ("user",)
        history = [self._message("system", 40), *(self._message(role, 106) for role in roles)]
        lines = history[1]["content"].split("\n")
        lines[1] = self._message("user", 13)["content"]
        edited = [history[0], {"role": "user", "content": "\n".join(lines)}, *history[2:]]
        prompts = {
            "at first": history,
            "with an early line changed": edited,
            "with an early turn dropped": [history[0], *history[3:]],
        }
        with self._up("--cache-reuse", "64") as url:
            for name, messages in prompts.items():
                _, tokens, _, evaluated, seconds = _chat(url, messages)
                print(f"{name}: {evaluated} of {tokens} tokens evaluated, in {seconds:.1f} s")

    def full_pool(self) -> None:
        """Measures the cost of a full cache: a pass masks every cell up to the last one in use."""
        with self._up("--no-cache-prompt") as empty_url, self._up() as full_url:
            for _ in range(httpx2.get(f"{full_url}/slots").json()[0]["n_ctx"] // 400):
                _chat(full_url, [self._message("user", 400)])
            seconds = {empty_url: 0.0, full_url: 0.0}
            for number in range(4 * len(self._rounds)):
                prompt = [self._message("user", 60)]
                for url in sorted(seconds, reverse=bool(number % 2)):
                    seconds[url] += _chat(url, prompt, 64, cache_prompt=False).seconds
        print(f"speed with a full pool: {seconds[empty_url] / seconds[full_url]:.2f}x of empty")

    @contextmanager
    def _up(self, *flags: str) -> Iterator[str]:
        with serving([*PACELINE, "up", *self._flags, *flags]) as server:
            _chat(server.url, _STORY)
            yield server.url

    def _turn(self, url: str, history: Messages) -> Reply:
        history.append(self._message("user", 40))
        reply = _chat(url, history, 24)
        history.append({"role": "assistant", "content": reply.text})
        return reply

    def _message(self, role: str, tokens: int) -> dict[str, str]:
        words = self._random.choices(_WORDS.split(), k=tokens * 12 // 13)
        lines = (" ".join(words[start : start + 12]) for start in range(0, len(words), 12))
        return {"role": role, "content": "\n".join(lines)}


def _body(messages: Messages, tokens: int, **fields: Any) -> dict[str, Any]:
    fixed = {"temperature": 0, "ignore_eos": True}
    return {"messages": messages, "max_tokens": tokens, **fixed, **fields}


def _chat(url: str, messages: Messages, tokens: int = 1, **fields: Any) -> Reply:
    start, body = time.perf_counter(), _body(messages, tokens, **fields)
    response = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=1800)
    seconds, reply = time.perf_counter() - start, response.raise_for_status().json()
    counts = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
    text = reply["choices"][0]["message"]["content"]
    return Reply(text, *counts, reply["timings"]["prompt_n"], seconds)


def _prefill_beside_a_stream(url: str, prompt: Messages) -> tuple[Reply, list[float]]:
    request_id = uuid.uuid4().hex
    story = _body(_STORY, 4000, request_id=request_id, cache_prompt=False)
    status = f"{url}/v1/requests/{request_id}"
    with ThreadPoolExecutor(1) as client:
        stream = client.submit(Server(url, None).time_reply, story)
        while httpx2.get(status).json().get("completion_tokens", 0) < 4 and not stream.done():
            time.sleep(0.2)
        start = time.perf_counter()
        reply = _chat(url, prompt, cache_prompt=False)
        httpx2.post(f"{status}/stop")
        sample = stream.result()
    ends = zip(sample.arrivals[1:], sample.gaps, strict=True)
    return reply, [gap for end, gap in ends if end > start]


_CASES = {
    "shared-prefix": Bench.shared_prefix,
    "turns": Bench.turns,
    "routing": Bench.routing,
    "smoothness": Bench.smoothness,
    "chunk-reuse": Bench.chunk_reuse,
    "full-pool": Bench.full_pool,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the prompt cache.")
    parser.add_argument("case", choices=_CASES)
    parser.add_argument("--peer", help="a server's command, to compare in shared-prefix")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="*", help="for `paceline up`")
    arguments = parser.parse_intermixed_args()
    _CASES[arguments.case](Bench(arguments.flags, arguments.peer, arguments.rounds))


if __name__ == "__main__":
    main()
