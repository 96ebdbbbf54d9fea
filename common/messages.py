"""The messages that gateways and workers exchange through Redis, as JSON.

A new field with a default is compatible in both directions. Any other change needs a new
`PROTOCOL_VERSION`.
"""

from typing import Literal

import msgspec

PROTOCOL_VERSION = 1

FinishReason = Literal["stop", "length", "abort"]
FailureCode = Literal[
    "worker_lost", "worker_error", "no_worker", "request_lost", "context_length_exceeded"
]


class Message(msgspec.Struct, frozen=True, kw_only=True):
    version: int = PROTOCOL_VERSION


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How tokens are picked. Each default here turns its feature off."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    logit_bias: dict[int, float] = {}
    banned: list[int] = []


class Job(Message, frozen=True, kw_only=True):
    """A request with every default filled in, so that any worker gives the same reply."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: list[str] = []
    ignore_eos: bool = False
    prediction: list[int] = []  # what the caller expects much of the reply to be


class Timings(msgspec.Struct, frozen=True, kw_only=True):
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    proposed: int = 0
    accepted: int = 0
    # Of those two counts, the tokens that came from the job's prediction.
    prediction_proposed: int = 0
    prediction_accepted: int = 0


class Tokens(Message, frozen=True, tag="tokens"):
    """What one step added to a reply. The text lags while a stop string or character is open."""

    ids: list[int]
    text: str


class Finished(Message, frozen=True, tag="finished"):
    reason: FinishReason
    timings: Timings = Timings()


class Failed(Message, frozen=True, tag="failed"):
    code: FailureCode
    message: str


Ending = Finished | Failed
Event = Tokens | Ending


def outcome_of(ending: Ending) -> str:
    return ending.reason if isinstance(ending, Finished) else "error"


class SlotReport(msgspec.Struct, frozen=True, kw_only=True):
    is_processing: bool = False
    kv_cells: int = 0
    draft_kv_cells: int = 0


class WorkerReport(Message, frozen=True, kw_only=True):
    """What a worker serves and how its slots stand."""

    name: str
    model: str
    card_id: str
    slots: list[SlotReport]


encode = msgspec.json.Encoder().encode
decode_event = msgspec.json.Decoder[Event](Event).decode
