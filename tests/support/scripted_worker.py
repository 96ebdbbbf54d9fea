"""A real worker loop and Redis link around a scripted model with a real vocabulary.

It runs on a thread, where a test can hold its passes, or as a process that a test can kill.
"""

import dataclasses
import functools
import os
import resource
import sys
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from common.broker.connection import connect
from common.broker.worker_side import WorkerBroker
from common.host.naming import new_name
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from common.protocol.card import VISION, ModelCard
from tests.support.processes import ROOT, Process
from tests.support.scripted import RealClock, ScriptedModel, engine_parts, sure_of
from tests.support.scripted_projector import ScriptedProjector
from tests.support.waiting import DEADLINE_SECONDS, wait_for
from worker.config import Caching, Timeouts
from worker.engine.image_prefill import Vision
from worker.main import Worker, run_worker
from worker.startup import load_worker_vocabulary

MODEL_NAME = "scripted"
CELLS = 2048
CACHING = Caching(is_on=True, host_bytes=2**20)
START = 1  # <|im_start|>, which opens each turn


@functools.cache
def load_vocabulary(path):
    header = GgufHeader.read(path)
    return header, Vocabulary(header)


@functools.cache
def worker_vocabulary_of(path):
    return load_worker_vocabulary(load_vocabulary(path)[0])


def echo(context, size):
    return sure_of(1000 + (sum(context) + len(context)) % 1000, size)


def start_drafter(redis_url, model_path):
    program = [sys.executable, "-m", "tests.support.scripted_drafter"]
    return Process(redis_url, model_path, program=program, cwd=ROOT)


class ScriptedWorker:
    """Replies with what `say` was given. Until then it echoes its prompt's tokens without end."""

    def __init__(
        self,
        redis_url,
        model_path,
        *,
        slots=4,
        lease=5.0,
        name=MODEL_NAME,
        cells=CELLS,
        is_live=False,
        template=None,
        sees=False,
    ):
        """If it `is_live`, its passes take real time, and it plans with no draft model."""
        header, self.vocabulary = load_vocabulary(model_path)
        size = self.vocabulary.size
        self._reply = None
        self._permits = None
        self._waiting = threading.Event()
        pace = {"clock": RealClock(), "cost": lambda tokens: 0.03 + tokens / 2e3} if is_live else {}
        self.target = ScriptedModel(self._script, size=size, cells=cells, **pace)
        self.target.during_pass = self._wait_for_permit
        self.draft = ScriptedModel(
            self._script, size=size, cells=cells, cost=lambda tokens: tokens / 1e3
        )
        self.parts = engine_parts(
            self.target,
            None if is_live else self.draft,
            speculate="auto" if is_live else 3,
            max_length=3,
            slots=slots,
            vocabulary=worker_vocabulary_of(model_path),
            caching=CACHING,
        )
        self.name = new_name()
        self.card = ModelCard.of(name, header, cells)
        if template:
            self.card = replace(self.card, chat_template=template)
        if sees:
            self.projector = ScriptedProjector(self.target)
            self.parts = dataclasses.replace(self.parts, vision=Vision(self.projector, cells, 0))
            self.card = replace(self.card, abilities=(*self.card.abilities, VISION))
        self.broker = WorkerBroker(connect(redis_url), self.name, self.card, lease)
        worker = Worker(self.parts, self.broker)
        self.engine, self.link = worker.engine, worker.link
        self._thread = threading.Thread(target=worker.serve, daemon=True)

    def _script(self, context):
        size = self.vocabulary.size
        if self._reply is None:
            return echo(context, size)
        # A chat prompt ends with START and three tokens of "assistant\n"; a raw one is one token.
        starts = [at for at, token in enumerate(context) if token == START]
        at = len(context) - (starts[-1] + 4 if starts else 1)
        return sure_of(self._reply[at] if at < len(self._reply) else self.vocabulary.eos, size)

    def say(self, text):
        self._reply = self.vocabulary.tokenize(text, parse_control=False)
        return self._reply

    def expected_text(self, count):
        """Returns the start of the reply to the first prompt that it prefilled."""
        context = list(self.target.passes[0][0].tokens)
        for _ in range(count):
            context.append(int(self._script(context).argmax()))
        return b"".join(map(self.vocabulary.piece, context[-count:])).decode(errors="replace")

    def hold(self):
        """From now on, each target pass waits for `allow`."""
        self._permits = threading.Semaphore(0)

    def wait_until_held(self):
        assert self._waiting.wait(DEADLINE_SECONDS)

    def allow(self, passes=1):
        for _ in range(passes):
            self.wait_until_held()
            self._waiting.clear()
            self._permits.release()

    def release(self):
        permits, self._permits = self._permits, None
        self._waiting.clear()
        if permits:
            permits.release()

    def wait_for_cancel(self, request_id):
        wait_for(lambda: request_id in self.link.inbox._messages.cancels)

    def _wait_for_permit(self):
        if permits := self._permits:
            self._waiting.set()
            permits.acquire()

    def start(self):
        self._thread.start()
        return self

    def stop(self):
        self.link.close()
        self.release()
        self._thread.join(DEADLINE_SECONDS)
        assert not self._thread.is_alive()


if __name__ == "__main__":
    worker = ScriptedWorker(sys.argv[1], Path(sys.argv[2]))

    def pace():
        """A prompt with one of these words does to the process what a native fault would."""
        prompts = [span.tokens for span in worker.target.passes[-1]]
        for word, fault in ((" crash", os.abort), (" hang", threading.Event().wait)):
            (token,) = worker.vocabulary.tokenize(word, parse_control=False)
            if any(token in tokens for tokens in prompts):
                fault()
        time.sleep(0.05)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker.target.during_pass = pace
    timeouts = Timeouts(lease=1.0, stall=2.0, drain=float(sys.argv[3]))
    run_worker(worker.parts, worker.card, connect(sys.argv[1]), timeouts)
