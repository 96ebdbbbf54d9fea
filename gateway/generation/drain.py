"""Graceful shutdown: new requests are refused while open replies finish."""

from dataclasses import dataclass

from common.errors import RequestError
from gateway.generation.relay import Relay


@dataclass
class Drain:
    _relay: Relay
    has_begun: bool = False
    is_over: bool = False

    @property
    def open_replies(self) -> int:
        return self._relay.readers

    def refuse_if_begun(self) -> None:
        if self.has_begun:
            raise shutting_down()

    def end(self) -> None:
        """Ends open replies with an error: a stream that just stops would look complete."""
        self.has_begun = self.is_over = True
        self._relay.shut_down(shutting_down())


def shutting_down() -> RequestError:
    message = "The gateway is shutting down."
    return RequestError(message, status=503, code="gateway_shutdown", retry_after=1)
