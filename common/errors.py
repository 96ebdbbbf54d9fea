"""The two kinds of error that a person is meant to read."""

from dataclasses import KW_ONLY, dataclass


class SetupError(Exception):
    """A command cannot go on. The message is one line that names the cause."""


class DamagedModelError(SetupError):
    """A model's weights, or the device that runs them, cannot be trusted."""


@dataclass(eq=False)
class RequestError(Exception):
    """A request cannot be served."""

    message: str
    _: KW_ONLY
    param: str | None = None  # the field at fault
    status: int = 400
    code: str = "invalid_request"
    request_id: str | None = None  # if the request had been queued
    retry_after: int | None = None  # in seconds
