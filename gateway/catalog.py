"""Which models the fleet serves, learnt from the workers' reports and cards in Redis."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from redis import RedisError

from common.broker.gateway_side import GatewayBroker
from common.card import ModelCard
from common.errors import RequestError
from gateway.prompt.pool import EncoderPool

_REFRESH_SECONDS = 1.0


class ServedModel(NamedTuple):
    card_id: str
    card: ModelCard


class Catalog:
    def __init__(self, broker: GatewayBroker, encoders: EncoderPool) -> None:
        self.started_at = int(time.time())
        self._broker = broker
        self._encoders = encoders
        self._cards: dict[str, ModelCard] = {}
        self._models: dict[str, ServedModel] = {}
        self._named_apart: set[str] = set()
        self._warmed: set[str] = set()
        self._only_other_versions = False

    @property
    def names(self) -> list[str]:
        return list(self._models)

    async def refresh(self) -> dict[str, ServedModel]:
        fleet = await self._broker.fleet()
        workers = Counter(worker.card_id for worker in fleet.workers)
        cards = {}
        for card_id in workers:
            if card := self._cards.get(card_id) or await self._broker.card(card_id):
                cards[card_id] = card
        queue_workers = Counter(cards[i].queue for i in workers.elements() if i in cards)
        # If workers of one name differ, the queue with the most of them gets the jobs, within
        # the smallest context among them: any of them may claim a job.
        ranked = sorted(
            cards.items(),
            key=lambda item: (queue_workers[item[1].queue], item[1].queue, -item[1].context_limit),
        )
        self._cards = cards
        self._models = {card.name: ServedModel(card_id, card) for card_id, card in ranked}
        if len(self._models) > 1:
            self._named_apart.update(self._models)
        self._only_other_versions = bool(fleet.other_versions and not fleet.workers)
        return self._models

    async def find(self, name: str | None) -> ServedModel:
        """With one model served, any name reaches it, except that of a model which was served
        beside it: whoever asks for that one does not mean the other."""
        models = self._models
        if name not in models and (len(models) != 1 or name in self._named_apart):
            models = await self.refresh()
        if name in self._named_apart and name not in models:
            raise RequestError(f"No worker is serving {name}.", status=503, code="no_worker")
        if not models:
            raise self.no_worker()
        if len(models) == 1:
            return next(iter(models.values()))
        if name is None or name not in models:
            raise RequestError(
                f"`model` must be one of: {', '.join(sorted(models))}.",
                param="model",
                status=404,
                code="model_not_found",
            )
        return models[name]

    def no_worker(self) -> RequestError:
        if self._only_other_versions:
            message = "All workers speak another protocol version than this gateway."
        else:
            message = "No worker is serving a model. One may still be loading."
        return RequestError(message, status=503, code="no_worker")

    async def warm(self) -> None:
        for card_id, card in list(self._models.values()):
            if card_id not in self._warmed:
                await self._encoders.warm(card_id, card)
                self._warmed.add(card_id)

    async def keep_fresh(self) -> None:
        while True:
            with suppress(RedisError):
                await self.refresh()
                await self.warm()
            await asyncio.sleep(_REFRESH_SECONDS)
