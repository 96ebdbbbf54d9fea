"""The models that a `paceline up` loads on demand, as it lists them for gateways."""

from typing import Literal

import msgspec

from common.protocol.messages import Failed

# "waiting" is for memory. "reloading" and "removed" follow an edit: the model's worker finishes
# the requests that it has, and must get no more.
ModelState = Literal[
    "loaded",
    "loading",
    "downloading",
    "waiting",
    "unloaded",
    "unloading",
    "reloading",
    "failed",
    "removed",
]


class ListedModel(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    state: ModelState
    aliases: tuple[str, ...] = ()
    abilities: tuple[str, ...] = ()
    # None until its file has been read. Until then `abilities` is only what its settings suggest.
    context_limit: int | None = None
    card_id: str | None = None  # of its last worker, which its next one will have too
    memory: dict[str, int] = {}  # the bytes that it takes when loaded, by device
    error: str | None = None  # why it failed, if it has not loaded since
    loads: int = 0
    load_seconds: float = 0.0  # of all those
    failures: int = 0

    @property
    def shown_state(self) -> ModelState:
        """The state for listings and metrics. A model that failed shows as `failed` until its next
        load, though it refuses requests only briefly."""
        return "failed" if self.error and self.state == "unloaded" else self.state


class Listing(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # of its `up`, in the form of a worker's
    models: list[ListedModel]
    capacity: dict[str, int]  # the bytes that they may take together, by device


def failure_of(model: ListedModel) -> Failed:
    """How the requests of a model that has failed end."""
    cause = (model.error or "").rstrip(".")
    return Failed("no_worker", f"{model.name} could not be loaded: {cause}.")
