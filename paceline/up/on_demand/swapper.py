"""Loads and unloads models: it reads the demand from Redis, asks the policy, and acts on that."""

import time
from contextlib import suppress

from redis import RedisError

from common.broker.up_side import Demand, UpBroker
from common.protocol.listing import ListedModel, Listing, failure_of
from common.protocol.messages import Failed
from paceline.up.on_demand.model import Model
from paceline.up.on_demand.policy import Phase, decide
from paceline.up.on_demand.roster import Roster

# Within this time, every gateway has seen that a model takes no more requests.
_CLOSING_SECONDS = 1.5
_REMOVED = Failed("no_worker", "The model has been removed.")


class Swapper:
    def __init__(self, roster: Roster, broker: UpBroker) -> None:
        self.has_settled = False  # once the pinned and preloaded models have loaded or failed
        self._roster, self._broker = roster, broker

    def tick(self) -> None:
        now, roster = time.monotonic(), self._roster
        roster.update(now)
        with suppress(RedisError):  # with no word of who is busy, nothing may be unloaded
            for model in roster.models.values():
                model.check_worker(self._broker, now)
            demand = self._exchange(now)
            for model in roster.models.values():
                is_wanted = model.name in demand.wanted or model.name in demand.queued
                model.observe(demand.activity.get(model.worker_name or ""), is_wanted, now)
                self._retire_if_closed(model, demand, now)
            self._act(now)
            is_busy = any(model.is_starting for model in roster.models.values())
            self.has_settled |= roster.is_sized and not is_busy

    def close(self) -> None:
        with suppress(RedisError):
            self._broker.withdraw()

    def _exchange(self, now: float) -> Demand:
        models, removed_at = self._roster.models.values(), self._roster.removed_at
        listed = [self._listed(model, now) for model in models if not model.is_companion]
        endings = {model.name: failure_of(model) for model in listed if model.state == "failed"}
        endings |= {
            name: _REMOVED for name, at in removed_at.items() if now - at < _CLOSING_SECONDS
        }
        workers = [model.worker_name for model in models if model.worker_name]
        capacity = dict(self._roster.whole_room.capacity)
        listing = Listing(name=self._broker.name, models=listed, capacity=capacity)
        return self._broker.exchange(listing, endings, workers)

    def _listed(self, model: Model, now: float) -> ListedModel:
        if model.closed_at is None:
            return model.listed(now)
        is_kept = model.name in self._roster.sources.models
        return model.listed(now, "reloading" if is_kept else "removed")

    def _retire_if_closed(self, model: Model, demand: Demand, now: float) -> None:
        """Its queued jobs are in its own vocabulary, so its worker takes those before it goes."""
        is_closed = model.closed_at is not None and now - model.closed_at > _CLOSING_SECONDS
        if is_closed and model.usage.phase == Phase.LOADED and model.name not in demand.queued:
            model.unload("it has been edited or removed", now)

    def _act(self, now: float) -> None:
        models = {model.usage: model for model in self._roster.models.values() if model.size}
        decision = decide(list(models), self._roster.room(), now)
        for usage in decision.unload:
            has_expired = now - usage.used_at >= usage.idle_limit
            reason = "it is idle" if has_expired else "another model needs its room"
            models[usage].unload(reason, now)
        for usage in decision.refuse:
            pinned = (m.name for u, m in models.items() if u.is_pinned and u not in decision.refuse)
            models[usage].fail(f"it does not fit beside the pinned {', '.join(pinned)}", now)
        if decision.load:
            models[decision.load].load(now)
