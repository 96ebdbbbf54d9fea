"""A model whose logits come from a function of its context, and an engine built around it.

It keeps its own copy of every sequence and checks each call as llama.cpp would, so a mistake in
the KV accounts fails a test, or changes the text.
"""

import functools
import time
import zlib
from collections import defaultdict
from concurrent.futures import Executor, Future

import numpy as np

from common.protocol.messages import Job, Sampling, Tokens
from tests.support.scripted_memory import ScriptedMemory
from tests.support.scripted_states import ScriptedStates
from worker.config import Caching, Drafting
from worker.costs.curve import CostCurve
from worker.engine import assembly
from worker.engine.engine import EngineParts
from worker.kv.cache import PrefixCache
from worker.kv.host import HostTier
from worker.kv.pool import KvPool
from worker.sampling.grammar import Grammars
from worker.slots.slot import WorkerVocabulary

# A token is a byte. Then come the end of a reply, and tokens of several bytes.
EOS = 256
LONG_PIECES = {257: b"?\n", 258: b"STOP", 259: "한".encode()[:2], 260: b"ST", 261: b"OP!"}
SIZE = 262
PIECES = [bytes([token]) if token < EOS else LONG_PIECES.get(token, b"") for token in range(SIZE)]


class AtOnce(Executor):
    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except ValueError as error:
            future.set_exception(error)
        return future


BYTES = WorkerVocabulary(
    lambda token: PIECES[token] if token < SIZE else b"",
    frozenset([EOS]),
    grammars=Grammars(PIECES, [EOS], lambda text: list(text.encode()), AtOnce()),
)
NO_CACHING = Caching()


def sure_of(token, size=SIZE):
    logits = np.zeros(size, np.float32)
    logits[token] = 30
    return logits


def babble(context, size=SIZE, salt=0):
    """Endless lower-case letters that depend on every token of the context."""
    return _random_letters(zlib.crc32(np.array(context, np.int32).tobytes()), size, salt).copy()


@functools.lru_cache(maxsize=2**14)  # a draft and its target ask about the same contexts
def _random_letters(seed, size, salt):
    rng = np.random.default_rng([salt, seed])
    logits = np.full(size, -30, np.float32)
    logits[ord("a") : ord("z") + 1] = rng.normal(0, 3, 26)
    return logits


def says(reply, prompt_length=1, size=SIZE, end=EOS):
    def script(context):
        at = len(context) - prompt_length
        return sure_of(reply[at] if 0 <= at < len(reply) else end, size)

    return script


def perfect(script):
    return lambda context: sure_of(script(context).argmax())


def always_wrong(context):
    return sure_of(ord("#"))


def right_sometimes(script, share):
    """Right on this share of contexts, and as sure of itself when it is wrong."""

    def draft(context):
        luck = zlib.crc32(bytes(token % 256 for token in context)) / 2**32
        return perfect(script)(context) if luck < share else always_wrong(context)

    return draft


def cpu_cost(size):
    return 0.06 + 0.1 * -(-size // 4) if size > 1 else 0.1


def flat_cost(size):
    return 0.1 + 0.0005 * size


def draft_cost(size):
    return 0.006 + 0.003 * size


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


class RealClock:
    """A pass really takes the time that it costs."""

    @property
    def now(self):
        return time.perf_counter()

    @now.setter
    def now(self, later):
        time.sleep(max(later - self.now, 0))

    def __call__(self):
        return self.now


class ScriptedModel:
    def __init__(
        self,
        script,
        *,
        cells=4096,
        size=SIZE,
        cost=cpu_cost,
        clock=None,
        max_batch_size=128,
        ids=256,
        states=None,
    ):
        """`states` makes it recurrent: it is the longest rollback, and the checkpoints."""
        self.script = script
        self.cells = cells
        self.vocabulary_size = size
        self.max_batch_size = self.max_outputs = max_batch_size
        self.cost = cost
        self.clock = clock or FakeClock()
        self.memory = ScriptedStates(cells, ids, *states) if states else ScriptedMemory(cells, ids)
        self.passes = []
        self.during_pass = lambda: None

    @property
    def used_cells(self):
        return self.memory.used

    @property
    def curve(self):
        measured = {size: self.cost(size) for size in range(1, self.max_batch_size + 1)}
        return CostCurve(measured, self.max_batch_size)

    def decode(self, spans):
        count = sum(len(span.tokens) for span in spans)
        assert 0 < count <= self.max_batch_size
        assert len({span.sequence for span in spans}) == len(spans)
        self.passes.append(list(spans))
        self.during_pass()
        rows, sizes = [], self.memory.run(spans)
        for span in spans:
            assert all(0 <= token < self.vocabulary_size for token in span.tokens)
            context = self.memory.tokens(span.sequence)
            ends = range(len(context) - span.outputs + 1, len(context) + 1)
            rows += [self.script(context[:end]) for end in ends]
        self.clock.now += sum(map(self.cost, sizes))
        return np.array(rows, np.float32).reshape(-1, self.vocabulary_size)


def engine_parts(
    target,
    draft=None,
    *,
    speculate=None,
    slots=4,
    vocabulary=BYTES,
    caching=NO_CACHING,
    more_drafters=(),
    **bounds,
):
    """Unless `speculate` is given, a draft proposes four tokens, and without one nothing does."""

    host = HostTier(caching.host_bytes)

    def cache(model):
        return PrefixCache(KvPool(model, model.curve, model.clock), host)

    speculate = speculate or (4 if draft else None)
    length = (
        {"max_length": 16} if speculate == "auto" else {"max_length": speculate, "is_fixed": True}
    )
    return EngineParts(
        target=cache(target),
        draft=draft and cache(draft),
        drafting=speculate and Drafting(**length | bounds),
        more_drafters=more_drafters,
        vocabulary=vocabulary,
        slot_count=slots,
        caching=caching,
    )


def build_engine(target, draft=None, **options):
    return assembly.build_engine(engine_parts(target, draft, **options))


def job(
    id="a",
    prompt=b">",
    max_tokens=40,
    stop=(),
    ignore_eos=False,
    prediction=b"",
    scope="",
    is_background=False,
    **sampling,
):
    return Job(
        id=id,
        prompt=list(prompt),
        max_tokens=max_tokens,
        stop=list(stop),
        ignore_eos=ignore_eos,
        prediction=list(prediction),
        cache_scope=scope,
        is_background=is_background,
        sampling=Sampling(**sampling),
    )


class Result:
    def __init__(self):
        self.ids, self.text, self.ending, self.steps = [], "", None, 0
        self.logprobs, self.prompt_logprobs = [], []


class Driver:
    """Steps an engine, and collects what it says for each request."""

    def __init__(self, engine):
        self.engine = engine
        self.results = defaultdict(Result)

    def admit(self, *jobs):
        for each in jobs:
            self.engine.admit(each)
        self._collect()

    def cancel(self, request_id):
        self.engine.cancel(request_id)
        self._collect()

    def step(self, count=1):
        for _ in range(count):
            self.engine.step()
            self._collect()

    def run(self, *jobs):
        """Runs everything to its end, and returns the first job's result."""
        self.admit(*jobs)
        while not self.engine.is_idle:
            self.step()
        return self.results[jobs[0].id] if jobs else None

    def _collect(self):
        for request_id, event in self.engine.take_events():
            result = self.results[request_id]
            assert result.ending is None, "an event came after the ending"
            if isinstance(event, Tokens):
                result.ids += event.ids
                result.text += event.text
                result.logprobs += event.logprobs or []
                result.prompt_logprobs += event.prompt_logprobs or []
                result.steps += 1
            else:
                result.ending = event


class Rig(Driver):
    """A scripted target, perhaps a scripted draft, and one fake clock."""

    channel = None

    def __init__(
        self,
        script=babble,
        draft=None,
        *,
        cells=4096,
        draft_cells=None,
        ids=256,
        cost=cpu_cost,
        draft_cost=draft_cost,
        sizes=(SIZE, SIZE),
        states=None,
        draft_states=None,
        **options,
    ):
        self.clock = self.channel.clock if self.channel else FakeClock()
        shared = {"ids": ids, "clock": self.clock}
        self.target = ScriptedModel(
            script, size=sizes[0], cost=cost, cells=cells, states=states, **shared
        )
        shared["states"] = draft_states
        self.draft = draft and ScriptedModel(
            draft, size=sizes[1], cost=draft_cost, cells=draft_cells or cells, **shared
        )
        self.parts = engine_parts(self.target, self.draft, **options)
        super().__init__(assembly.build_engine(self.parts, self.channel))
