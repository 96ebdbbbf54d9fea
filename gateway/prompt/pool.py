"""Runs prompt encoding or image decoding in child processes. A crash or hang costs one request."""

import asyncio
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from common.errors import RequestError
from common.protocol.card import ModelCard
from gateway.prompt.tasks import (
    LENGTH_BYTES,
    Call,
    DecodeImage,
    Describe,
    Refusal,
    Result,
    Task,
    frame,
    refusal,
)

TIME_LIMIT_SECONDS = 5.0
CHILDREN = 2
_LOAD_SECONDS = 60.0  # for a vocabulary

log = logging.getLogger(__name__)

_decode = msgspec.json.Decoder[Result | Refusal](Result | Refusal).decode


class _Child:
    def __init__(self) -> None:
        self._process: Process | None = None
        self._cards: set[str] = set()

    async def run(self, call: Call) -> Result | Refusal:
        if self._process is None or self._process.returncode is not None:
            self._process, self._cards = await _spawn(), set()
        if call.card and call.card_id not in self._cards:
            # Loading is a call of its own, so that its failure is never blamed on a prompt.
            loaded = await self._exchange(replace(call, task=Describe(), seconds=_LOAD_SECONDS))
            if isinstance(loaded, Refusal):
                problem = f"The gateway cannot load the vocabulary of {call.card.name}"
                log.error("%s: %s", problem, loaded.message)
                return Refusal(f"{problem}; see its log.", None, "vocabulary_error", 500)
            self._cards.add(call.card_id)
        return await self._exchange(replace(call, card=None))

    async def _exchange(self, call: Call) -> Result | Refusal:
        process = self._process
        assert process is not None
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(frame(call))
            length = int.from_bytes(await process.stdout.readexactly(LENGTH_BYTES))
            return _decode(await process.stdout.readexactly(length))
        except (asyncio.IncompleteReadError, OSError, RuntimeError):
            if await process.wait() == -signal.SIGALRM:
                return refusal(call.task, f"took more than {call.seconds:g} s to prepare.")
            return refusal(call.task, "crashed the tokenizer.")

    async def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


async def _spawn() -> Process:
    # A vocabulary needs no GPU, and opening one would take memory from the workers.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
    command = (sys.executable, "-P", "-m", "gateway.prompt.child")
    return await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, env=environment)


class EncoderPool:
    def __init__(self, time_limit: float = TIME_LIMIT_SECONDS) -> None:
        self._time_limit = time_limit
        self._children = [_Child() for _ in range(CHILDREN)]
        self._idle = asyncio.LifoQueue[_Child]()  # the last one used is still in the CPU's cache
        for child in self._children:
            self._idle.put_nowait(child)

    async def run(self, card_id: str, card: ModelCard | None, task: Task | DecodeImage) -> Result:
        child = await self._idle.get()
        # If the caller is cancelled, the exchange still runs to its end. Otherwise the child's
        # next user would read this result.
        exchange = asyncio.create_task(child.run(Call(card_id, card, task, self._time_limit)))
        exchange.add_done_callback(lambda _: self._idle.put_nowait(child))
        result = await asyncio.shield(exchange)
        if isinstance(result, Refusal):
            raise RequestError(
                result.message, param=result.param, status=result.status, code=result.code
            )
        return result

    async def warm(self, card_id: str, card: ModelCard) -> None:
        """Loads a vocabulary into the children, so that no request has to wait for that."""
        with suppress(RequestError):
            await asyncio.gather(*(self.run(card_id, card, Describe()) for _ in self._children))

    async def close(self) -> None:
        for child in self._children:
            await child.close()
