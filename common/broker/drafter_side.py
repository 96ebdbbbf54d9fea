"""What a remote drafter does in Redis: report itself, list the workers, and get messages."""

from typing import NamedTuple

import redis
from redis.client import PubSub

from common.broker import scripts
from common.protocol.card import ModelCard
from common.protocol.drafts import LEASE_SECONDS, DrafterReport, pack
from common.protocol.messages import encode, read_report


class Roster(NamedTuple):
    workers: set[str]
    cards: dict[str, bool]  # by id: whether any worker of that card takes remote drafts
    is_subscribed: bool


class DrafterBroker:
    def __init__(self, client: redis.Redis, name: str) -> None:
        self._client, self._channel = client, scripts.key("to_drafter", name)
        self._identity = {"name": name, "database": scripts.database_of(client)}
        self._beat = client.register_script(scripts.source("drafter_beat"))

    def beat(self, report: DrafterReport, lease: float = LEASE_SECONDS) -> Roster:
        """Publishes the drafter's report, and lists the live workers. A lease of 0 unregisters."""
        arguments = encode({**self._identity, "channel": self._channel, "lease": lease})
        is_subscribed, entries = self._beat(args=[arguments, pack(report)])
        workers = [worker for data, _ in entries if (worker := read_report(data))]
        taking = {worker.card_id for worker in workers if worker.takes_drafts}
        cards = {worker.card_id: worker.card_id in taking for worker in workers}
        return Roster({worker.name for worker in workers}, cards, bool(is_subscribed))

    def card(self, card_id: str) -> ModelCard | None:
        packed = self._client.get(scripts.key("card", card_id))
        return ModelCard.unpack(packed) if isinstance(packed, bytes) else None

    def subscribe(self) -> PubSub:
        subscription = self._client.pubsub()
        subscription.subscribe(self._channel)
        return subscription
