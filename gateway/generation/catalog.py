"""Which models the fleet serves, and which of them a request reaches. It learns them from Redis:
from the workers' reports and model cards, and from the listings of models that load on demand."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace
from redis import RedisError

from common.broker.gateway_side import Fleet, GatewayBroker
from common.errors import RequestError
from common.protocol.card import COMPLETION, EMBEDDING, RERANK, VISION, ModelCard
from common.protocol.listing import ListedModel
from gateway.config import GatewayConfig
from gateway.generation.on_demand import OnDemandModels
from gateway.generation.presence import Presence
from gateway.generation.redis_health import RedisHealth
from gateway.generation.retry import Retry
from gateway.prompt.pool import EncoderPool
from gateway.prompt.tasks import DescribeFormat
from gateway.request import check_ability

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
        self._longest_wait = config.limits.longest_wait or math.inf
        self.on_demand = OnDemandModels(broker, config.limits.worker_patience)
        self._presence = Presence(config.limits.worker_patience)
        self._default = config.default_model
        self._first_model: str | None = None  # the first that this gateway saw served alone
        self._aliases: dict[str, str] = {}  # they outlast their workers, as clients' settings do
        self._cards: dict[str, ModelCard] = {}
        self._distinct_names: set[str] = set()  # models that were seen beside another
        self._warmed: set[str] = set()
        self._refreshed_at = 0.0

    async def fleet(self, *, with_metrics: bool = False) -> Fleet:
        return await self._broker.fleet(with_metrics=with_metrics)

    async def refresh(self) -> dict[str, ServedModel]:
        fleet = await self._broker.fleet()
        self.on_demand.update(fleet.listings)
        closed = self.on_demand.closed
        workers = Counter(
            each.card_id for each in fleet.workers if not (each.is_draining or each.model in closed)
        )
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
        self.models = {
            card.name: ServedModel(card_id, _seeing_if_any(card, cards.values()))
            for card_id, card in ranked
        }
        self._learn_names()
        self._distinct_names.update(name for name in fleet.loading if self.models.keys() - {name})
        self._refreshed_at = time.monotonic()
        self._presence.update(fleet, self._refreshed_at)
        return self.models

    def _learn_names(self) -> None:
        kept = {alias: name for alias, name in self._aliases.items() if not self._is_offered(name)}
        cards = sorted(self._cards.values(), key=lambda card: card.name)
        self._aliases = kept | {alias: card.name for card in cards for alias in card.aliases}
        if listed := self.on_demand.models.values():
            self._aliases |= {alias: model.name for model in listed for alias in model.aliases}
        elif len(self.models) == 1:
            self._first_model = self._first_model or next(iter(self.models))
        elif self.models:
            is_ambiguous = len(self._able(COMPLETION)) > 1 and not self._default
            if is_ambiguous and not self._distinct_names.issuperset(self.models):
                log.warning("with several models, an unknown name gets a 404: see --default-model")
            self._distinct_names.update(self.models)

    @property
    def lacks_default(self) -> bool:
        return bool(self._default) and self._real_name(self._default) not in self.names()

    def names(self) -> list[str]:
        """Returns the models that are served or load on demand. Some clients take the first, so
        that is the default, and then come those that chat."""
        default = self._real_name(self._default or self._first_model)
        return sorted(
            dict.fromkeys([*self.on_demand.models, *sorted(self.models)]),
            key=lambda name: (name != default, COMPLETION not in self.describe(name).abilities),
        )

    def describe(self, name: str) -> ListedModel:
        """Returns what is known of one of `names`."""
        listed = self.on_demand.models.get(name)
        if name not in self.models:
            assert listed
            return listed
        card = self.models[name].card
        return ListedModel(
            name=name,
            state="loaded",
            aliases=listed.aliases if listed else card.aliases,
            abilities=card.abilities,
            context_limit=card.context_limit,
        )

    async def look_up(self, name: str | None) -> ListedModel:
        """Describes the model that a name reaches, and loads nothing."""
        found = await self._retry(self._meant, name, "")
        if not self._is_offered(found):
            raise self.no_worker(found)
        return self.describe(found)

    def wait_state(self, name: str) -> str | None:
        """Says what a model's waiting requests wait for, unless that is only a slot."""
        if name in self.models:
            return None
        if not (listed := self.on_demand.models.get(name)):
            return "loading" if name in self._presence.loading else None
        if listed.state in ("waiting", "unloading", "reloading"):
            return "waiting"
        return "downloading" if listed.state == "downloading" else "loading"

    async def find(self, name: str | None, need: str = "") -> tuple[str, ServedModel | None]:
        """Returns the name of the model that a request reaches, and the model if requests can be
        queued for it. `need` is the ability that the request asks for, or "" if any will do."""
        return await self._retry(self._find, name, need)

    async def require(self, name: str | None, need: str = "") -> ServedModel:
        """Like `find`, for a request that waits for a model only if that loads on demand."""
        found, served = await self.find(name, need)
        if served is None and found in self.on_demand.models:
            served = await self.wait_for(name, need)
        if served is None:
            raise self.no_worker(found)
        return served

    async def wait_for(
        self, name: str | None, need: str, is_over: Callable[[str], bool] = lambda model: False
    ) -> ServedModel | None:
        """Asks for a model, and waits until requests can be queued for it. Returns None once
        `is_over`. The time of a download or a load does not count towards --max-wait."""
        deadline = time.monotonic() + self._longest_wait
        while True:
            found, served = await self.find(name, need)
            if served or is_over(found):
                return served
            listed = self.on_demand.models.get(found)
            if listed and listed.state in ("downloading", "loading"):
                deadline = time.monotonic() + self._longest_wait
            if time.monotonic() > deadline:
                raise _no_room(found) if listed else self.no_worker(name)
            await self._retry(self.on_demand.ask_for, found)
            await self._retry.pause()

    async def _find(self, name: str | None, need: str) -> tuple[str, ServedModel | None]:
        found = await self._meant(name, need)
        if found in self.models or found not in self.on_demand.models:
            return found, self.models.get(found)
        if need and (listed := self.describe(found)).context_limit:
            check_ability(found, listed.abilities, COMPLETION if need == VISION else need)
        card = await self.on_demand.card(found)
        return found, card and ServedModel(*card)

    async def _meant(self, name: str | None, need: str) -> str:
        if self._health.refusal:  # otherwise a replica would look like a fleet with no workers
            await self._health.check()
        is_stale = time.monotonic() - self._refreshed_at > _FRESH_SECONDS
        if is_stale and not self._is_certain(name, need):
            self._refreshed_at = time.monotonic()
            try:
                await self.refresh()
            except RedisError:
                self._refreshed_at = 0.0
                raise
        try:
            return self._resolve(name, need)
        except RequestError:
            await self.refresh()  # never refuse on a stale view of the fleet
            return self._resolve(name, need)

    def _real_name(self, name: str | None) -> str | None:
        return name if name is None or self._is_offered(name) else self._aliases.get(name, name)

    def _is_offered(self, name: str) -> bool:
        return name in self.models or name in self.on_demand.models

    def _is_expected(self, name: str) -> bool:
        """Whether a model is served, or is worth waiting for."""
        return self._is_offered(name) or name in self._presence.expected

    def _is_known(self, name: str) -> bool:
        is_faulty = self._presence.is_faulty(name)
        return self._is_expected(name) or name in self._distinct_names or is_faulty

    def _is_certain(self, name: str | None, need: str) -> bool:
        with suppress(RequestError):
            found = self._resolve(name, need)
            # A name that reaches a model only for want of its own may have been added just now.
            is_exact = not (name and self.on_demand.models) or self._real_name(name) == found
            return found in self.models and is_exact
        return False

    def _able(self, need: str) -> list[str]:
        """The models that have an ability, or else those whose files have yet to tell."""
        models = list(map(self.describe, self.names()))
        if able := [model.name for model in models if need in model.abilities]:
            return able
        if need == VISION:
            return self._able(COMPLETION)
        return [model.name for model in models if not (model.context_limit or model.error)]

    def _resolve(self, name: str | None, need: str) -> str:
        """Returns the name of the model that is meant. A known model's name or alias never reaches
        another. Any other name reaches the default model, or else the only one. Both are chosen
        among the models that can do what is asked."""
        name = self._real_name(name)
        if name in self.models:
            return name
        if name in self.on_demand.removed:
            raise self._not_found()
        if name and self._is_known(name):
            meant = name
        elif not (meant := self._stand_in(need, is_named=bool(name))):
            if not (expected := self._presence.expected):
                raise self.no_worker()
            return min(expected)
        if not self._is_expected(meant):
            raise self.no_worker(meant)
        return meant

    def _stand_in(self, need: str, *, is_named: bool) -> str:
        """The model for a request that names none that is known, or "" if there are no models."""
        # If no model can do what is asked, one that is starting or restarting may.
        coming = self._presence.expected.difference(self.names(), self.on_demand.removed)
        choices = self._able(need or COMPLETION) or sorted(coming)[:1] or self.names()
        default = self._real_name(self._default)
        if default and default not in self.on_demand.removed:
            generates = need not in (EMBEDDING, RERANK)
            # A default that is absent or unreadable may chat, so no other answers for it.
            is_read = self._is_offered(default) and self.describe(default).abilities
            if default in choices or not choices or (generates and not is_read):
                return default
            # A mistyped name must not get vectors of whichever model comes first.
            if generates or not is_named:
                return choices[0]
        if len(choices) > 1:
            has_first = choices[0] == self._first_model or choices[0] in self.on_demand.models
            if is_named or not has_first:
                raise self._not_found()
        return next(iter(choices), "")

    def _not_found(self) -> RequestError:
        names = ", ".join(sorted(self.names()))
        message = f"`model` must be one of: {names}." if names else "No model is listed."
        return RequestError(message, param="model", status=404, code="model_not_found")

    def no_worker(self, name: str | None = None) -> RequestError:
        """Says why a model, or with no name the whole fleet, serves no request."""
        name = self._real_name(name)
        name = name if name and self._is_known(name) else self._real_name(self._default)
        message = self._presence.why_unserved(name) + self.causes(name)
        return RequestError(message, status=503, code="no_worker")

    def causes(self, name: str | None) -> str:
        """Returns the sentences to append on why a model's workers failed. Of a model on demand,
        its `up` names the cause instead, for as long as that holds."""
        return "" if name in self.on_demand.models else self._presence.causes(name)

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


def _seeing_if_any(card: ModelCard, cards: Iterable[ModelCard]) -> ModelCard:
    """Returns the card with vision if any of the model's workers has a projector. Only those
    claim images."""
    seeing = (each for each in cards if each.queue == card.queue and VISION in each.abilities)
    return replace(card, abilities=next(seeing, card).abilities)


def _no_room(name: str) -> RequestError:
    message = f"No memory came free for {name} within the longest wait."
    return RequestError(message, status=503, code="queue_timeout")
