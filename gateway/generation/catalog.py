"""Which models the fleet serves, learnt from the workers' reports and model cards in Redis."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from redis import RedisError

from common.broker.gateway_side import Fleet, GatewayBroker
from common.errors import RequestError
from common.protocol.card import ModelCard
from gateway.config import GatewayConfig
from gateway.generation.redis_health import RedisHealth
from gateway.generation.retry import Retry
from gateway.prompt.pool import EncoderPool

_REFRESH_SECONDS = 1.0
# Requests that wait for a model share a view of the fleet that is at most this old.
_FRESH_SECONDS = 0.1


class ServedModel(NamedTuple):
    card_id: str
    card: ModelCard


class Catalog:
    def __init__(
        self,
        broker: GatewayBroker,
        health: RedisHealth,
        retry: Retry,
        encoders: EncoderPool,
        config: GatewayConfig,
    ) -> None:
        self.started_at = int(time.time())
        self.models: dict[str, ServedModel] = {}
        self._broker = broker
        self._retry = retry
        self._encoders = encoders
        self._health = health
        self._patience = config.limits.worker_patience
        self._cards: dict[str, ModelCard] = {}
        self._present: set[str] = set()  # served, loading or draining
        self._loading: set[str] = set()
        self._gone_at: dict[str, float] = {}
        self._distinct_names: set[str] = set()  # models that were seen beside another
        self._warmed: set[str] = set()
        self._only_other_versions = False
        self._refreshed_at = 0.0

    async def fleet(self, *, with_metrics: bool = False) -> Fleet:
        return await self._broker.fleet(with_metrics=with_metrics)

    async def refresh(self) -> dict[str, ServedModel]:
        fleet = await self._broker.fleet()
        workers = Counter(worker.card_id for worker in fleet.workers if not worker.is_draining)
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
        self.models = {card.name: ServedModel(card_id, card) for card_id, card in ranked}
        if len(self.models) > 1:
            self._distinct_names.update(self.models)
        self._distinct_names.update(name for name in fleet.loading if self.models.keys() - {name})
        self._only_other_versions = bool(fleet.other_versions and not fleet.workers)

        now = self._refreshed_at = time.monotonic()
        present = fleet.loading | {worker.model for worker in fleet.workers}
        gone_at = self._gone_at | dict.fromkeys(self._present - present, now)
        self._gone_at = {name: at for name, at in gone_at.items() if now - at < self._patience}
        self._present, self._loading = present, fleet.loading
        return self.models

    async def find(self, name: str | None) -> tuple[str, ServedModel | None]:
        """Returns the name of the model that a request reaches, and the model if it is served."""
        return await self._retry(self._find, name)

    async def require(self, name: str | None) -> ServedModel:
        """Like `find`, for a request that does not wait for a model that is loading."""
        _, served = await self.find(name)
        if served is None:
            raise self.no_worker()
        return served

    async def _find(self, name: str | None) -> tuple[str, ServedModel | None]:
        if self._health.refusal:  # otherwise a replica would look like a fleet with no workers
            await self._health.check()
        if time.monotonic() - self._refreshed_at > _FRESH_SECONDS and not self._is_certain(name):
            self._refreshed_at = time.monotonic()
            try:
                await self.refresh()
            except RedisError:
                self._refreshed_at = 0.0
                raise
        try:
            found = self._resolve(name)
        except RequestError:
            await self.refresh()  # never refuse on a stale view of the fleet
            found = self._resolve(name)
        return found, self.models.get(found)

    def _is_certain(self, name: str | None) -> bool:
        models = self.models
        is_another = name in self._distinct_names or name in self._present or name in self._gone_at
        return name in models or (len(models) == 1 and not is_another)

    def _resolve(self, name: str | None) -> str:
        """Returns the name of the model that is meant. With one model served, any name means it,
        except that of a model which is expected or was seen beside it."""
        models, expected = self.models, self._present | self._gone_at.keys()
        if name in models or name in expected:
            return name
        if name in self._distinct_names:
            raise RequestError(f"No worker is serving {name}.", status=503, code="no_worker")
        if len(models) == 1:
            return next(iter(models))
        if models:
            message = f"`model` must be one of: {', '.join(sorted(models))}."
            raise RequestError(message, param="model", status=404, code="model_not_found")
        if expected:
            return min(expected)
        raise self.no_worker()

    def no_worker(self) -> RequestError:
        if self._only_other_versions:
            message = "All workers speak another protocol version than this gateway."
        elif self._loading:
            message = f"No worker is ready: {', '.join(sorted(self._loading))} is still loading."
        elif self._present:
            message = "No worker takes new requests: all are draining."
        else:
            message = "No worker is serving a model, and none is loading one."
        return RequestError(message, status=503, code="no_worker")

    async def warm(self) -> None:
        for card_id, card in list(self.models.values()):
            if card_id not in self._warmed:
                await self._encoders.warm(card_id, card)
                self._warmed.add(card_id)

    async def watch(self) -> None:
        while True:
            with suppress(RedisError):
                await self.refresh()
                await self.warm()
            await asyncio.sleep(_REFRESH_SECONDS)
