"""The two kinds of error that a person is meant to read."""

from dataclasses import KW_ONLY, dataclass
from itertools import takewhile
from pathlib import Path


class SetupError(Exception):
    """A command cannot go on. The message is one line that names the cause."""

    def __init__(self, message: str, path: Path | str | None = None) -> None:
        """`path` is the file that the message names, as it is spelt there."""
        super().__init__(message)
        self._path = path

    def without_folders(self) -> str:
        """Returns the message as anyone may read it. Its file has only its name, and it ends
        before any clause that may hold another path, such as one that a library wrote."""
        message = str(self)
        if self._path:
            message = message.replace(str(self._path), Path(self._path).name)
        clauses = takewhile(lambda clause: "/" not in clause, message.split(": "))
        return ": ".join(clauses) or "its log says why"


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
