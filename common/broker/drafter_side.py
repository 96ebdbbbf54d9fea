"""What a remote drafter does in Redis: say that it is there, see the workers, and hear letters."""

from typing import NamedTuple

import redis
from redis.client import PubSub

from common.broker import scripts
from common.protocol.card import ModelCard
from common.protocol.drafts import LEASE_SECONDS, DrafterReport, pack
from common.protocol.messages import encode


class Roster(NamedTuple):
    workers: set[str]
    cards: dict[str, bool]  # by id: whether any worker of that card takes remote drafts
    is_subscribed: bool


class DrafterBroker:
    def __init__(self, client: redis.Redis, name: str) -> None:
        self._client, self._name = client, name
        self._database = scripts.database_of(client)
        self._beat = client.register_script(scripts.source("drafter_beat"))

    def beat(self, report: DrafterReport, lease: float = LEASE_SECONDS) -> Roster:
        """With no lease, it leaves."""
        arguments = encode({"name": self._name, "lease": lease, "database": self._database})
        is_subscribed, workers, cards = self._beat(args=[arguments, pack(report)])
        return Roster(
            {name.decode() for name in workers},
            {card.decode(): bool(takes_drafts) for card, takes_drafts in cards},
            bool(is_subscribed),
        )

    def card(self, card_id: str) -> ModelCard | None:
        packed = self._client.get(scripts.key("card", card_id))
        return ModelCard.unpack(packed) if isinstance(packed, bytes) else None

    def subscribe(self) -> PubSub:
        subscription = self._client.pubsub()
        subscription.subscribe(scripts.key("letters", self._name))
        return subscription
