"""What a `paceline up` of several models does in Redis: list them, and learn which are in use."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import redis

from common.broker import scripts
from common.host.naming import is_name_of, new_name
from common.protocol.listing import Listing
from common.protocol.messages import Failed, WorkerFault, WorkerReport, encode, read_report

_LEASE_SECONDS = 5


class Activity(NamedTuple):
    held: int  # requests
    ended: int  # since the worker started, so that a short request is not missed


class Demand(NamedTuple):
    wanted: set[str]  # models that requests wait for at a gateway
    queued: set[str]  # models that have jobs in a queue
    activity: dict[str, Activity]  # by worker


class UpBroker:
    def __init__(self, client: redis.Redis) -> None:
        self.name = new_name()
        self._list = client.register_script(scripts.source("list_models"))
        self._fleet = client.register_script(scripts.source("fleet"))

    def exchange(
        self,
        listing: Listing,
        endings: Mapping[str, Failed],
        workers: Sequence[str],
        seconds: float = _LEASE_SECONDS,
    ) -> Demand:
        """Publishes the listing, and ends the queued jobs of the models in `endings`, and those
        in a vocabulary that their model's worker no longer has."""
        arguments = {
            "host": self.name,
            "seconds": seconds,
            "listing": encode(listing).decode(),
            "cards": [model.card_id for model in listing.models if model.card_id],
            "coming": {model.name: model.state != "loaded" for model in listing.models},
            "endings": {model: encode(ending).decode() for model, ending in endings.items()},
            "workers": workers,
        }
        wanted, queued, activity = self._list(args=[encode(arguments)])
        return Demand(
            set(map(bytes.decode, wanted)),
            set(map(bytes.decode, queued)),
            {name: Activity(*each) for name, each in zip(workers, activity, strict=True)},
        )

    def withdraw(self) -> None:
        self.exchange(Listing(name=self.name, models=[], capacity={}), {}, [], seconds=0)

    def report_of(self, pid: int) -> WorkerReport | None:
        """The report of this machine's worker with that process id, once it is serving."""
        entries, *_ = self._fleet(args=[b"{}"])
        reports = (read_report(data) for data, _ in entries)
        return next((each for each in reports if each and is_name_of(each.name, pid)), None)

    def fault_of(self, pid: int) -> str | None:
        """Why this machine's worker with that process id refused to start, if it said so."""
        *_, stored, _listings = self._fleet(args=[b"{}"])
        faults = (msgspec.json.decode(each, type=WorkerFault) for each in stored)
        return next((each.cause for each in faults if is_name_of(each.name, pid)), None)
