"""Seeded traffic that admits, cancels, pauses, shares, shifts and evicts, and a check of a pool."""

import random
from collections import Counter

from tests.support.scripted import job

POOL_CELLS = 256
_LONGEST_PROMPT = 150


def sequences_of(cache, engine=None):
    uses = engine._admission._uses.values() if engine else ()
    parked = [use.parked._sequence for use in uses if use.parked]
    return [*cache._running, *cache._cached, *parked]


def audit(cache, engine=None):
    """Checks a pool's counts of cells and ids against its sequences. Returns the sequences."""
    pool, sequences = cache.pool, sequences_of(cache, engine)
    ids = [sequence.id for sequence in sequences]
    assert sorted(ids + pool._free_ids) == list(range(pool.limits.sequences))
    held = {cell for sequence in sequences for cell in sequence.cell_ids}
    in_use = {cell for each in sequences if each not in cache._cached for cell in each.cell_ids}
    assert pool.empty_cells == pool.model.cells - len(held) >= 0
    assert pool.free_cells == pool.model.cells - len(in_use)
    host = cache.host
    assert host.size == sum(saved.state.nbytes for saved in host._saved) <= host.capacity
    return sequences


def count_calls(monkeypatch, owner, *names):
    calls = Counter()

    def counted(name, original):
        def method(*arguments):
            calls[name] += 1
            return original(*arguments)

        return method

    for name in names:
        monkeypatch.setattr(owner, name, counted(name, getattr(owner, name)))
    return calls


class Traffic:
    def __init__(self, driver, seed, slots):
        self.requests = []
        self._driver, self._slots = driver, slots
        self._random = random.Random(seed)
        self._systems = [self._words(40) for _ in range(2)]

    def run(self, actions, check):
        driver, draw = self._driver, self._random
        for _ in range(actions):
            running = [each for each in self.requests if not driver.results[each.id].ending]
            if len(running) < self._slots and (not running or draw.random() < 0.3):
                self.requests.append(self._request())
                driver.admit(self.requests[-1])
            elif draw.random() < 0.05:
                driver.cancel(draw.choice(running).id)
            else:
                driver.step()
            check()
        driver.run()
        check()

    def assert_texts(self, alone):
        """Checks each reply against `alone`, which runs a request with no cache or draft."""
        for request in self.requests:
            result, whole = self._driver.results[request.id], alone(request)
            length = len(result.ids) if result.ending.reason == "abort" else len(whole)
            assert result.ids == whole[:length], request.id

    def _request(self):
        draw = self._random
        return job(
            str(len(self.requests)),
            self._prompt(),
            draw.choice([1, 5, 20, 90]),
            ignore_eos=True,
            scope=draw.choice(["", "", "", "", "", "", "another key", None]),
            is_background=draw.random() < 0.15,
            temperature=0.7,
            seed=draw.randrange(3),
        )

    def _prompt(self):
        draw = self._random
        fresh = draw.choice([*self._systems, []]) + self._words(draw.randint(1, 60))
        if not self.requests:
            return fresh
        earlier = draw.choice(self.requests[-8:])
        text = earlier.prompt + self._driver.results[earlier.id].ids
        cut = draw.randrange(len(text) // 2 + 1)
        regenerate, next_turn = earlier.prompt, text + self._words(draw.randint(1, 12))
        edit = text[:cut] + self._words(draw.randint(0, 9)) + text[cut + draw.randint(0, 20) :]
        prompt = draw.choice([fresh, regenerate, next_turn, next_turn, edit, edit])
        return prompt if 0 < len(prompt) <= _LONGEST_PROMPT else fresh

    def _words(self, count):
        return [self._random.randrange(3, 250) for _ in range(count)]
