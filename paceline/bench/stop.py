"""Times Stop against a running Paceline, until the slot is free.

A companion request streams throughout. It gets a chunk from every step, which shows when the step
that was under way at the Stop began and ended. The stopped stream's last chunk is written to Redis
together with the free slot, so its arrival is when the slot is known to be free.
"""

import asyncio
import json
import random
import secrets
import time
from typing import Any

import httpx2

from paceline.bench.processes import ServerFailed

# A reply that repeats one word, so that every step has text to send.
_COMPANION = {"prompt": "a a a a", "temperature": 0, "ignore_eos": True}
PROMPTS = {
    "decoding": "Once upon a time, in a lighthouse far from land,",
    "prompt": "The tide came in, and the tide went out again. " * 60,
}


class Stream:
    def __init__(self, http: httpx2.AsyncClient, body: dict[str, Any]) -> None:
        self.id = secrets.token_hex(8)
        self.chunks: list[float] = []
        self.ended_at = 0.0
        self._http = http
        self._task = asyncio.create_task(self._read(body | {"stream": True, "request_id": self.id}))

    async def _read(self, body: dict[str, Any]) -> None:
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    if json.loads(line[6:])["choices"][0]["finish_reason"]:
                        self.ended_at = time.perf_counter()
                    else:
                        self.chunks.append(time.perf_counter())

    async def wait_for_chunks(self, more: int) -> None:
        count = len(self.chunks) + more
        while len(self.chunks) < count:
            if self._task.done():
                raise ServerFailed(f"a stream ended early: {self._task.exception()}")
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        (await self._http.post(f"/v1/requests/{self.id}/stop")).raise_for_status()
        await self._task


async def trial(http: httpx2.AsyncClient, phase: str) -> tuple[float, float, float]:
    """Returns the time to a free slot, the length of the step under way, and the time past it."""
    companion = Stream(http, _COMPANION)
    await companion.wait_for_chunks(1)
    stopped = Stream(http, {"prompt": PROMPTS[phase], "ignore_eos": True, "cache_prompt": False})
    await (stopped if phase == "decoding" else companion).wait_for_chunks(3)
    await asyncio.sleep(random.uniform(0, companion.chunks[-1] - companion.chunks[-2]))

    stopped_at = time.perf_counter()
    await stopped.stop()
    busy = sum(slot["is_processing"] for slot in (await http.get("/slots")).json())
    if busy != 1:
        raise ServerFailed(f"{busy} slots are busy after a Stop; only the companion's should be")
    await companion.stop()

    # The chunk of the step under way is sent just before the ending, on another connection.
    step_end = min(companion.chunks, key=lambda moment: abs(moment - stopped.ended_at))
    step = step_end - companion.chunks[companion.chunks.index(step_end) - 1]
    return stopped.ended_at - stopped_at, step, stopped.ended_at - max(step_end, stopped_at)
