"""Which models the fleet serves, learnt from the workers' reports and model cards in Redis."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from redis import RedisError

from common.broker.gateway_side import Fleet, GatewayBroker
from common.errors import RequestError
from common.protocol.card import ModelCard
from common.protocol.messages import WorkerFault
from gateway.config import GatewayConfig
from gateway.generation.redis_health import RedisHealth
from gateway.generation.retry import Retry
from gateway.prompt.pool import EncoderPool
from gateway.prompt.tasks import DescribeFormat

_REFRESH_SECONDS = 1.0
# Requests that wait for a model share a view of the fleet that is at most this old.
_FRESH_SECONDS = 0.1

log = logging.getLogger(__name__)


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
        self._default = config.default_model
        self._first_model: str | None = None  # the first that this gateway saw served alone
        self._aliases: dict[str, str] = {}  # they outlast their workers, as clients' settings do
        self._faults: list[WorkerFault] = []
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
        self._faults = fleet.faults
        self._learn_names()
        self._distinct_names.update(name for name in fleet.loading if self.models.keys() - {name})
        self._only_other_versions = bool(fleet.other_versions and not fleet.workers)

        now = self._refreshed_at = time.monotonic()
        present = fleet.loading | {worker.model for worker in fleet.workers}
        gone_at = self._gone_at | dict.fromkeys(self._present - present, now)
        self._gone_at = {name: at for name, at in gone_at.items() if now - at < self._patience}
        self._present, self._loading = present, fleet.loading
        return self.models

    def _learn_names(self) -> None:
        kept = {alias: name for alias, name in self._aliases.items() if name not in self.models}
        cards = sorted(self._cards.values(), key=lambda card: card.name)
        self._aliases = kept | {alias: card.name for card in cards for alias in card.aliases}
        if len(self.models) == 1:
            self._first_model = self._first_model or next(iter(self.models))
        elif self.models:
            if not (self._default or self._distinct_names.issuperset(self.models)):
                log.warning("with several models, an unknown name gets a 404: see --default-model")
            self._distinct_names.update(self.models)

    @property
    def lacks_default(self) -> bool:
        return bool(self._default) and self._real_name(self._default) not in self.models

    def names(self) -> list[str]:
        """Returns the served models, the default first, since some clients take the first."""
        default = self._real_name(self._default or self._first_model)
        return sorted(self.models, key=lambda name: (name != default, name))

    async def find(self, name: str | None) -> tuple[str, ServedModel | None]:
        """Returns the name of the model that a request reaches, and the model if it is served."""
        return await self._retry(self._find, name)

    async def require(self, name: str | None) -> ServedModel:
        """Like `find`, for a request that does not wait for a model that is loading."""
        found, served = await self.find(name)
        if served is None:
            raise self.no_worker(found)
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

    def _real_name(self, name: str | None) -> str | None:
        return name if name is None or name in self.models else self._aliases.get(name, name)

    def _is_expected(self, name: str) -> bool:
        """Whether a model is served, or is worth waiting for."""
        return name in self.models or name in self._present or name in self._gone_at

    def _is_known(self, name: str) -> bool:
        is_faulty = any(fault.model == name for fault in self._faults)
        return self._is_expected(name) or name in self._distinct_names or is_faulty

    def _is_certain(self, name: str | None) -> bool:
        with suppress(RequestError):
            return self._resolve(name) in self.models
        return False

    def _resolve(self, name: str | None) -> str:
        """Returns the name of the model that is meant. A known model's name or alias never reaches
        another. Any other name reaches the default model, or else the only one."""
        name = self._real_name(name)
        if name and self._is_known(name):
            meant = name
        elif default := self._real_name(self._default):
            meant = default
        elif len(self.models) == 1:
            return next(iter(self.models))
        elif not name and self._first_model in self.models:
            return self._first_model
        elif self.models:
            message = f"`model` must be one of: {', '.join(sorted(self.models))}."
            raise RequestError(message, param="model", status=404, code="model_not_found")
        elif expected := self._present | self._gone_at.keys():
            return min(expected)
        else:
            raise self.no_worker()
        if not self._is_expected(meant):
            raise self.no_worker(meant)
        return meant

    def no_worker(self, name: str | None = None) -> RequestError:
        """Says why a model, or with no name the whole fleet, serves no request."""
        name = self._real_name(name)
        name = name if name and self._is_known(name) else self._real_name(self._default)
        loading = sorted(each for each in self._loading if name in (None, each))
        if self._only_other_versions:
            message = "All workers speak another protocol version than this gateway."
        elif loading:
            message = f"No worker is ready: {', '.join(loading)} is still loading."
        elif any(name in (None, each) for each in self._present):
            message = "No worker takes new requests: all are draining."
        elif name:
            message = f"No worker is serving {name}."
        else:
            message = "No worker is serving a model, and none is loading one."
        return RequestError(message + self.causes(name), status=503, code="no_worker")

    def causes(self, name: str | None) -> str:
        """Returns a sentence to append for the latest fault of a model, or of each model."""
        latest = {fault.model: fault.cause for fault in self._faults if name in (None, fault.model)}
        return "".join(
            f" A worker of {model} failed: {cause.rstrip('.')}." for model, cause in latest.items()
        )

    async def warm(self) -> None:
        for card_id, card in list(self.models.values()):
            if card_id not in self._warmed:
                await self._encoders.warm(card_id, card)
            if card_id not in self._warmed:  # several callers may have waited for that
                self._warmed.add(card_id)
                with suppress(RequestError):  # a request is told what is wrong with the template
                    format = await self._encoders.run(card_id, card, DescribeFormat())
                    log.info("the chat format of %s: %s", card.name, format.text)

    async def watch(self) -> None:
        while True:
            with suppress(RedisError):
                await self.refresh()
                await self.warm()
            await asyncio.sleep(_REFRESH_SECONDS)
