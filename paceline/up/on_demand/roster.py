"""The models that `up` has now. It follows their sources, and gives each its share."""

import logging
import math
from collections import Counter

from common.host.cores import usable_cores
from common.host.memory import available_bytes
from paceline.settings.several_models import SeveralModelsSettings
from paceline.up.on_demand.model import Host, Model
from paceline.up.on_demand.policy import Phase, Room, Usage
from paceline.up.on_demand.sizing import Question
from paceline.up.on_demand.sources import Declared, Sources
from worker.backend.llama.devices import HOST

_POLL_SECONDS = 0.5  # for edits
_MAX_SIZERS = 4
# Shares wait for the sizes of all models at hand, but not for one that takes longer than this.
_SIZING_SECONDS = 60.0

log = logging.getLogger(__name__)


class Roster:
    def __init__(self, sources: Sources, settings: SeveralModelsSettings, host: Host) -> None:
        self.models = {name: Model(declared, host) for name, declared in sources.models.items()}
        self.removed_at: dict[str, float] = {}
        self.sources = sources
        self.is_sized = False  # every model at hand has its share, or has failed
        self._budget = settings.memory or {}
        self._most_models = settings.most_models or math.inf
        self._capacity = {HOST: available_bytes()}  # as it was with no model loaded
        self._host = host
        self._poll_at = 0.0

    @property
    def whole_room(self) -> Room:
        return Room(self._capacity, self._most_models)

    def room(self) -> Room:
        """Other programs may have taken some of the host's memory since the start."""
        usages = [model.usage for model in self.models.values()]
        ours = sum(usage.needs[HOST] for usage in usages if usage.phase != Phase.UNLOADED)
        host = min(self._capacity[HOST], available_bytes() + ours)
        return Room(self._capacity | {HOST: host}, self._most_models)

    def update(self, now: float) -> None:
        if now >= self._poll_at:
            self.sources.poll()
            self._poll_at = now + _POLL_SECONDS
        names = dict.fromkeys([*self.sources.models, *self.models])
        followed = (self._follow(name, self.sources.models.get(name), now) for name in names)
        self.models = {model.name: model for model in followed if model}
        for model in self.models.values():
            model.check_sizing(now)
            if model.sizing:
                self._capacity = model.sizing.capacity | self._capacity
                self._capacity[HOST] = min(self._capacity[HOST], model.sizing.capacity[HOST])
        self._size([model for model in self.models.values() if not model.is_companion], now)

    def _follow(self, name: str, declared: Declared | None, now: float) -> Model | None:
        """A model that is replaced or removed stays until its worker has gone."""
        if old := self.models.get(name):
            if declared and declared.recipe == old.declared.recipe and old.closed_at is None:
                old.update(declared)
                return old
            if old.usage.phase != Phase.UNLOADED:
                old.closed_at = old.closed_at or now
                return old
            old.stop_sizing()
        if not declared:
            log.info("%s is removed", name)
            self.removed_at[name] = now
            return None
        log.info("%s is %s", name, "replaced" if old else "added")
        self.removed_at.pop(name, None)
        return Model(declared, self._host, old)

    def _size(self, models: list[Model], now: float) -> None:
        """A model that must be fetched, or that has failed, is sized only when it is wanted."""
        unsized = [model for model in models if model.is_due_for_sizing]
        at_hand = [model for model in unsized if model.is_at_hand]
        for model in (*self._next_to_size(at_hand), *(m for m in unsized if not m.is_at_hand)):
            if not model.sizer:
                model.start_sizing(self._question(model))
        self.is_sized = all(m.sizer and now - m.sizer.started_at > _SIZING_SECONDS for m in at_hand)
        for model in models:
            if self.is_sized and model.sizing and not model.size:
                others = (_at_least(other) for other in models if other is not model)
                model.take_share([each for each in others if each], self.whole_room)

    def _next_to_size(self, models: list[Model]) -> list[Model]:
        """The first runs alone, since others would take from the free memory that it reads. Pinned
        models come first, since the others are fitted to what those leave."""
        has_sized = any(model.sizing for model in self.models.values())
        models = [model for model in models if model.usage.is_pinned] or models
        models = sorted(models, key=lambda model: (not model.sizer, model.usage.wanted_at is None))
        return models[: min(usable_cores(), _MAX_SIZERS) if has_sized else 1]

    def _question(self, model: Model) -> Question:
        pinned = Counter[str]()
        for other in self.models.values():
            if other.usage.is_pinned and other.sizing:
                pinned.update(other.usage.needs or other.sizing.sizes[0].needs)
        return Question(self._capacity, self._budget, dict(pinned), model.declared.is_found)


def _at_least(model: Model) -> Usage | None:
    """Returns a model's needs at its least context. One that is not fetched yet needs nothing,
    but counts when the spare memory is divided."""
    if model.sizing:
        return Usage(model.sizing.sizes[0].needs, is_pinned=model.usage.is_pinned)
    return None if model.error else Usage()
