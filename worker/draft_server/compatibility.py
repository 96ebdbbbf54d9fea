"""Finds which of the fleet's models a draft server can draft for, and why not for the others."""

import logging
from collections.abc import Callable, Mapping

from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from worker.speculation.pairing import vocabulary_difference

_NO_TAKERS = (
    "its workers take no drafts: they have --speculate off, cannot speculate, or are too old"
)

log = logging.getLogger(__name__)


class Compatibility:
    def __init__(self, header: GgufHeader, fetch: Callable[[str], ModelCard | None]) -> None:
        self.serves: list[str] = []  # card ids
        self.unused: dict[str, str] = {}  # reasons, by model
        self._header = header
        self._fetch = fetch
        self._compared: dict[str, tuple[str, str | None]] = {}  # by card: model and difference
        self._logged: dict[str, str | None] | None = None

    def update(self, cards: Mapping[str, bool]) -> bool:
        """Takes the live workers' card ids, each with whether its workers take drafts. Returns
        whether anything has changed."""
        # Each card is fetched and compared only once, since it is megabytes.
        for card_id in cards.keys() - self._compared.keys():
            if card := self._fetch(card_id):
                difference = vocabulary_difference(GgufHeader.from_bytes(card.header), self._header)
                reason = difference and f"the vocabularies differ: {difference}"
                self._compared[card_id] = card.name, reason
        verdicts: dict[str, str | None] = {}
        serves = []
        for card_id in sorted(cards.keys() & self._compared.keys()):
            model, reason = self._compared[card_id]
            reason = reason or (None if cards[card_id] else _NO_TAKERS)
            verdicts[model] = verdicts.get(model, reason) and reason
            if reason is None:
                serves.append(card_id)
        self._log(verdicts)
        unused = {model: reason for model, reason in verdicts.items() if reason}
        has_changed = (serves, unused) != (self.serves, self.unused)
        self.serves, self.unused = serves, unused
        return has_changed

    def _log(self, verdicts: dict[str, str | None]) -> None:
        if not verdicts and verdicts != self._logged:
            log.info("waiting for workers")
        for model, reason in verdicts.items() - (self._logged or {}).items():
            if reason:
                log.warning("unused by %s: %s", model, reason)
            else:
                log.info("drafting for %s", model)
        self._logged = verdicts
