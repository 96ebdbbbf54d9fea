"""A gateway's view of the models that `paceline up` loads on demand, and how it asks for one."""

import asyncio
import time
from contextlib import suppress
from typing import get_args

from redis import RedisError

from common.broker.gateway_side import GatewayBroker
from common.errors import RequestError
from common.protocol.card import ModelCard
from common.protocol.listing import ListedModel, Listing, ModelState, failure_of

# All requests that wait for one model share one call to Redis in this time.
_ASK_SECONDS = 0.3
_BEST_FIRST = get_args(ModelState)


class OnDemandModels:
    def __init__(self, broker: GatewayBroker, patience: float) -> None:
        self.models: dict[str, ListedModel] = {}  # in the order in which they are listed
        self.removed: set[str] = set()
        self.closed: set[str] = set()  # their workers must get no more requests
        self._broker = broker
        self._patience = patience
        self._listed_at = 0.0
        self._names_by_up: dict[str, list[str]] = {}
        self._asked_at: dict[str, float] = {}
        self._cards: dict[str, ModelCard] = {}

    def update(self, listings: list[Listing]) -> None:
        """Takes in the current listings. If there are none, it keeps the last ones for a while,
        since a restarted Redis has none."""
        if listings:
            self._listed_at = time.monotonic()
        elif time.monotonic() - self._listed_at < self._patience:
            return
        best: dict[str, ListedModel] = {}
        for model in (model for listing in listings for model in listing.models):
            other = best.get(model.name, model)
            best[model.name] = min(other, model, key=lambda each: _BEST_FIRST.index(each.state))
        models = {name: model for name, model in best.items() if model.state != "removed"}
        # A model whose `up` has gone is not removed, but has no worker.
        dropped = (name for each in listings for name in self._names_by_up.get(each.name, ()))
        known = self.removed.union(best, dropped)
        self._names_by_up = {each.name: [m.name for m in each.models] for each in listings}
        self.models, self.removed = models, known - models.keys()
        self.closed = {name for name, m in best.items() if m.state in ("reloading", "removed")}
        in_use = {model.card_id for model in models.values()}
        self._cards = {card_id: card for card_id, card in self._cards.items() if card_id in in_use}

    async def card(self, name: str) -> tuple[str, ModelCard] | None:
        """Returns the card of a model that has been loaded before, so that its requests can be
        checked and queued at once. Raises if the model has just failed."""
        model = self.models[name]
        if model.state == "failed":
            failure = failure_of(model)
            raise RequestError(failure.message, status=503, code=failure.code)
        if not model.card_id:
            return None
        if card := self._cards.get(model.card_id) or await self._broker.card(model.card_id):
            self._cards[model.card_id] = card
        return (model.card_id, card) if card else None

    async def ask_for(self, name: str) -> None:
        now = time.monotonic()
        if name in self.models and now - self._asked_at.get(name, 0.0) > _ASK_SECONDS:
            self._asked_at[name] = now
            await self._broker.want(name)

    async def keep_asking(self, name: str) -> None:
        while True:
            with suppress(RedisError):
                await self.ask_for(name)
            await asyncio.sleep(_ASK_SECONDS)
