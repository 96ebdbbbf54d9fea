"""The messages that gateways and workers exchange through Redis, as JSON.

A new field with a default is compatible in both directions. If an older worker must not ignore it,
declare it in `capabilities`. Any other change needs a new `PROTOCOL_VERSION`.
"""

import zlib
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from common.protocol.images import Image
from common.protocol.sections import ReasoningBudget, Section

PROTOCOL_VERSION = 1
# The version of a job that needs any capability, so that a worker of release 0.1 refuses it.
EXTENDED_JOB_VERSION = 2

# The tags around reasoning and tool calls. Where a model has them as control tokens, they add
# nothing to a reply's text, unless its job has `shows_tags`.
TAGS = (
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>"),
)

FinishReason = Literal["stop", "length", "abort"]
# The origins that every release of the gateway can decode. Any other goes in `exact_origin`.
_BASIC_ORIGINS = ("target", "draft_model", "lookup", "prediction")
SamplerName = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
]
SlotState = Literal["idle", "prompt", "decode", "paused"]
FailureCode = Literal[
    "worker_lost",
    "worker_error",
    "no_worker",
    "queue_timeout",
    "request_lost",
    "context_length_exceeded",
    "invalid_grammar",
    "invalid_image",
]


class Message(msgspec.Struct, frozen=True, kw_only=True):
    version: int = PROTOCOL_VERSION


class Breaker(msgspec.Struct, frozen=True, array_like=True):
    """A sequence breaker of DRY, as tokens: any of `heads`, and then `tail`."""

    heads: list[int]
    tail: list[int]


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
    top_n_sigma: float = -1.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_breakers: list[Breaker] = []
    min_keep: int = 0
    samplers: list[SamplerName] | None = None  # those to apply, in order; None for all, as usual


class Job(Message, frozen=True, kw_only=True):
    """A request with every default filled in, so that any worker gives the same reply."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: list[str] = []
    ignore_eos: bool = False
    prediction: list[int] = []  # what the caller expects much of the reply to be
    token_origins: bool = False
    written: list[int] = []  # the reply so far, when a worker takes it over from another
    # Jobs of one scope share cached prompts, as with vLLM's `cache_salt`. None bypasses the cache.
    cache_scope: str | None = ""
    # Jobs of one such scope draft from each other's replies. None is the same as `cache_scope`.
    reply_scope: str | None = None
    is_background: bool = False
    family: str | None = None  # with n > 1, the id of the first choice with this prompt
    grammar: str | None = None  # as llguidance takes it
    shows_tags: bool = False
    tags: dict[int, str] = {}  # control tokens besides `TAGS` that add this text to the reply
    logprobs: int | None = None  # how many top logprobs to return for each token
    least_indent: int = 0  # n_indent: the reply ends before a later line that is indented less
    soft_seconds: float | None = None  # t_max_predict_ms, in seconds
    post_sampling_probs: bool = False  # logprobs are those of the distribution that was sampled
    scores_prompt: bool = False  # the prompt's tokens get logprobs too
    scored: int = 0  # how many of them have one, when a worker takes the job over from another
    reports_progress: bool = False  # of its prefill; a worker that cannot gives the same reply
    sections: list[Section] = []  # if there are any, stop strings apply only in content
    reasoning_budget: ReasoningBudget | None = None
    # In the prompt's order. Only a worker knows how many tokens they take, so it reports the
    # prompt's size, checks that it fits, and lowers `max_tokens` to the room that is left.
    images: list[Image] = []
    counts_only: bool = False  # the reply ends after that report, even if the prompt does not fit
    # A job with these generates nothing. Its prompt is inputs of these lengths, to embed or score.
    input_lengths: list[int] = []
    query_length: int = 0  # a cross-encoder's inputs have the document after this many tokens


class Timings(msgspec.Struct, frozen=True, kw_only=True):
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    proposed: int = 0
    accepted: int = 0
    # Of those two counts, the tokens that came from the job's prediction.
    prediction_proposed: int = 0
    prediction_accepted: int = 0
    # Tokens that other workers wrote. The times and counts above leave them out.
    inherited: int = 0
    failovers: int = 0
    cached: int = 0  # prompt tokens that came from the cache, and needed no prefill


class TokenOrigin(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which drafter first proposed a token, and the text that the token released."""

    origin: str  # "target" or a drafter's name: the nearest of `_BASIC_ORIGINS`
    text: str
    exact_origin: str | None = None

    @classmethod
    def of(cls, origin: str, text: str) -> "TokenOrigin":
        if origin in _BASIC_ORIGINS:
            return cls(origin, text)
        return cls("lookup" if origin in ("grammar", "recall") else "draft_model", text, origin)


class Logprob(msgspec.Struct, frozen=True, array_like=True):
    id: int
    piece: bytes
    logprob: float
    top: list["Logprob"]


class Progress(msgspec.Struct, frozen=True):
    """How far a prompt is prefilled, as llama-server's `prompt_progress`."""

    total: int
    cache: int
    processed: int  # with those from the cache
    time_ms: int


class Tokens(Message, frozen=True, tag="tokens"):
    """What one step added to a reply. A partial stop string or character is held back."""

    ids: list[int]
    text: str
    origins: list[TokenOrigin] = []  # if the job asks; their texts add up to `text`
    digest: int | None = None  # of the reply's text up to here
    logprobs: list[Logprob] | None = None  # if the job asks; an end token has none
    # If the job asks, these come before the reply, in events of their own.
    progress: Progress | UnsetType = UNSET
    prompt_logprobs: list[Logprob] | UnsetType = UNSET  # of the prompt's next tokens
    # The prompt's size with its images. This is the first event of a job that has any.
    prompt_tokens: int | UnsetType = UNSET


class Finished(Message, frozen=True, tag="finished"):
    reason: FinishReason
    timings: Timings = Timings()
    digest: int | None = None  # of the whole text
    stop: str | None = None  # the stop string that ended it
    vectors: bytes | UnsetType = UNSET  # of a job's inputs, in order, as little-endian float32


class Failed(Message, frozen=True, tag="failed"):
    code: FailureCode
    message: str


class Declined(Failed, frozen=True, tag="failed"):
    """A failure that may be the worker's own, so that another worker should try the request.
    If none can, readers get it as any other `Failed`."""


Ending = Finished | Failed
Event = Tokens | Ending


def extend_digest(digest: int, text: str) -> int:
    """Extends the checksum of a reply's text, which starts at 0. If Redis loses its newest events
    and a worker writes different ones, this shows a reader that the two do not join up."""
    return zlib.crc32(text.encode(), digest)


class SlotReport(msgspec.Struct, frozen=True, kw_only=True):
    state: SlotState = "idle"
    n_ctx: int = 0  # the cells of the pool that it shares with its worker's other slots
    kv_cells: int = 0
    draft_kv_cells: int = 0
    # Of the whole pool: the cells that requests hold, each counted once, and those only cached.
    pool_used_cells: int | None = None
    pool_cached_cells: int = 0


class CacheSummary(msgspec.Struct, frozen=True):
    """A worker's cached prefixes, and the costs by which a claim weighs them against a wait."""

    hashes: frozenset[str] = frozenset()
    token_seconds: float = 0.0  # to prefill one token
    turnover_seconds: float = 0.0  # until a slot comes free, when all are busy


class Weights(msgspec.Struct, frozen=True):
    """Which weights a worker runs. Copies of the same files have the same hashes."""

    label: str  # for people: the names of the files
    model_hash: str  # shared by all quantizations of a model, with the same adapters
    exact_hash: str


class WorkerFault(msgspec.Struct, frozen=True):
    """Why a worker refused to start, or took itself out of the fleet."""

    name: str
    model: str
    cause: str


class WorkerReport(Message, frozen=True, kw_only=True):
    """What a worker serves and how its slots stand."""

    name: str
    model: str
    card_id: str
    slots: list[SlotReport]
    is_draining: bool = False
    takes_drafts: bool = False  # from remote drafters
    weights: Weights | None = None  # workers of older releases publish none


def read_report(data: bytes) -> WorkerReport | None:
    """Decodes a worker's report. Returns None if it is of another protocol version."""
    is_known = msgspec.json.decode(data, type=Message).version == PROTOCOL_VERSION
    return msgspec.json.decode(data, type=WorkerReport) if is_known else None


encode = msgspec.json.Encoder().encode
decode_event = msgspec.json.Decoder[Event](Event).decode
