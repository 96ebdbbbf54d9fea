"""Remote drafters on a fake clock: real engines and messages, and a network that takes time."""

from collections import deque

from common.protocol.drafts import BEAT_SECONDS, pack, read_from_drafter, read_from_worker
from tests.support.scripted import SIZE, FakeClock, Rig, ScriptedModel, draft_cost
from worker.draft_server.engine import DraftEngine
from worker.kv.cache import PrefixCache
from worker.kv.pool import KvPool
from worker.speculation.drafters.remote import Arrival

CARD = "card"
_TICK = 0.0005


def draft_engine(model, name="drafter", slots=8):
    return DraftEngine(name, "small", PrefixCache(KvPool(model, model.curve, model.clock)), slots)


class SimulatedDrafter:
    """It has a clock of its own, which is brought up to the worker's whenever that looks."""

    def __init__(self, script, name, now, *, delay=0.001, slots=8, cost=draft_cost, **options):
        self.clock = FakeClock()
        self.clock.now = now
        self.model = ScriptedModel(script, cost=cost, clock=self.clock, **options)
        self.engine = draft_engine(self.model, name, slots)
        self.delay = delay  # each way
        self.is_frozen = False
        self.tamper = lambda message: message
        self.incoming, self.outgoing = deque(), deque()  # with the times at which they arrive
        self._next_beat = now

    def run_until(self, time):
        clock, engine = self.clock, self.engine
        while clock.now < time and not self.is_frozen:
            while self.incoming and self.incoming[0][0] <= clock.now:
                engine.receive(read_from_worker(self.incoming.popleft()[1]))
            if clock.now >= self._next_beat:
                self._next_beat = clock.now + BEAT_SECONDS
                self._send(engine.report([CARD], {}, 2 * self.delay))
            is_busy = engine.step()
            for _, message in engine.take_messages():
                self._send(message)
            if not is_busy:
                clock.now = min(
                    time, self.incoming[0][0] if self.incoming else time, self._next_beat
                )
        clock.now = max(clock.now, time)

    def _send(self, message):
        self.outgoing.append((self.clock.now + self.delay, pack(self.tamper(message))))


class SimulatedChannel:
    worker, card_id = "worker", CARD

    def __init__(self, clock):
        self.clock = clock
        self.drafters = {}
        self.sent = []
        self.carried_bytes = self.carried_messages = 0
        self.is_lost = lambda message: False

    def send(self, name, message):
        self.sent.append(message)
        self.carried_bytes += len(pack(message))
        self.carried_messages += 1
        if (drafter := self.drafters.get(name)) and not self.is_lost(message):
            drafter.incoming.append((self.clock.now + drafter.delay, pack(message)))

    def receive(self, seconds):
        deadline, arrivals = self.clock.now + seconds, []
        while True:
            for drafter in self.drafters.values():
                drafter.run_until(self.clock.now)
                while drafter.outgoing and drafter.outgoing[0][0] <= self.clock.now:
                    time, data = drafter.outgoing.popleft()
                    self.carried_bytes += len(data)
                    self.carried_messages += 1
                    if message := read_from_drafter(data):
                        arrivals.append(Arrival(time, message))
            if arrivals or self.clock.now >= deadline:
                return arrivals
            self.clock.now = min(self.clock.now + _TICK, deadline)


class RemoteRig(Rig):
    """A worker under `auto`, to which drafters can be added."""

    def __init__(self, *arguments, **options):
        self.channel = SimulatedChannel(FakeClock())
        super().__init__(*arguments, **{"speculate": "auto"} | options)

    def add(self, script, name="drafter", size=SIZE, **options):
        drafter = SimulatedDrafter(script, name, self.clock.now, size=size, **options)
        self.channel.drafters[name] = drafter
        self.idle(0.5 + drafter.delay)
        return drafter

    def idle(self, seconds):
        self.clock.now += seconds
        for drafter in self.channel.drafters.values():
            drafter.run_until(self.clock.now)
