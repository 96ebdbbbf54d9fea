"""A request as the gateway sees it, whatever API it came in, and how it becomes a job."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from common.broker.submission import Priority
from common.errors import RequestError
from common.protocol.card import COMPLETION, EMBEDDING, RERANK, ModelCard
from common.protocol.defaults import FALLBACK_SAMPLING
from common.protocol.messages import Job, Sampling
from gateway.attachments import Attachment
from gateway.reasoning import Reasoning

REQUEST_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")

MAX_CHOICES = 64

# As chat templates take it: `role` and `content`, and perhaps `name`, `reasoning_content`,
# `tool_calls` or `tool_call_id`.
TemplateMessage = dict[str, Any]


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    is_strict: bool = False
    is_deferred: bool = False  # it may be called, but a message defines it, not the template

    @property
    def definition(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Tools(msgspec.Struct, frozen=True):
    all: list[Tool]
    allowed: list[str] = []  # their names, if not all may be called
    is_required: bool = False
    is_parallel: bool = True


class Format(msgspec.Struct, frozen=True):
    """What a reply must match: a JSON schema, unless there is a GBNF grammar."""

    param: str
    schema: Any = None
    gbnf: str | None = None


class ChatPrompt(msgspec.Struct, frozen=True, tag=True):
    messages: list[TemplateMessage]
    tools: Tools | None = None
    variables: dict[str, Any] = {}  # for the template
    is_continued: bool = False  # the reply continues the last message
    param: str = "messages"  # the field that errors name
    implies_thinking: bool = False  # `enable_thinking` is the dialect's default, not the client's
    images: list[Attachment] = []  # their markers are in the messages' content


class RawPrompt(msgspec.Struct, frozen=True, tag=True):
    text: str
    images: list[Attachment] = []  # their markers are in the text
    param: ClassVar[str] = "prompt"


class MixedPrompt(msgspec.Struct, frozen=True, tag=True):
    parts: list[str | int]  # texts and token ids
    param: ClassVar[str] = "prompt"


class InfillPrompt(msgspec.Struct, frozen=True, tag=True):
    prefix: str
    suffix: str
    typed: str = ""  # goes after the prefix
    files: list[tuple[str, str]] | None = None  # names and texts; None omits the repository header
    reply_tokens: int = 0  # to leave room for
    param: str = "suffix"


class Inputs(msgspec.Struct, frozen=True, tag=True):
    """One job's share of the texts that a request embeds, or of the documents that it reranks."""

    items: list[str | list[int]]
    param: str
    query: str | None = None
    first_index: int = 0  # in the whole request
    truncates: bool = False
    # With `truncates`, lower limits than the context: for a whole input, and for its own text.
    max_tokens: int | None = None
    max_text_tokens: int | None = None
    dimensions: int | None = None
    needs_pooling: bool = False  # its reply has room for only one vector an input


class Prediction(msgspec.Struct, frozen=True, tag=True):
    """What the caller expects much of the reply to be."""

    text: str


class TextBias(msgspec.Struct, frozen=True):
    """An entry of `logit_bias` that applies to each token of a text."""

    text: str
    bias: float | None  # None bans them


Prompt = ChatPrompt | RawPrompt | MixedPrompt | InfillPrompt | Inputs

# For each ability: what it does, the kind of model that has it, and its route.
_ABILITIES = {
    COMPLETION: ("generate text", "a chat model", "/v1/chat/completions"),
    EMBEDDING: ("make embeddings", "an embedding model", "/v1/embeddings"),
    RERANK: ("rerank", "a reranker", "/v1/rerank"),
}


def check_ability(name: str, abilities: Sequence[str], wanted: str) -> None:
    """Refuses a request that is for another kind of model."""
    if wanted not in abilities:
        _, kind, path = next(_ABILITIES[each] for each in abilities if each in _ABILITIES)
        message = f"{name} cannot {_ABILITIES[wanted][0]}: it is {kind}, for {path}."
        raise RequestError(message, param="model", code="wrong_model_kind")


def images_of(prompt: Prompt) -> list[Attachment]:
    return prompt.images if isinstance(prompt, ChatPrompt | RawPrompt) else []


def default_sampling(card: ModelCard, flags: dict[str, Any]) -> dict[str, Any]:
    return FALLBACK_SAMPLING | card.recommended_sampling | card.recommended_xtc | flags


def no_such_token(param: str, token: int, vocabulary_size: int) -> RequestError:
    message = f"`{param}` has token {token}, but ids run from 0 to {vocabulary_size - 1}."
    return RequestError(message, param=param)


def too_long(prompt: Prompt, count: str, limit: int) -> RequestError:
    message = f"The prompt has {count} tokens, but the context holds {limit}, reply included."
    return RequestError(message, param=prompt.param, code="context_length_exceeded")


def request_not_found() -> RequestError:
    message = "No request has this id, or it ended too long ago."
    return RequestError(message, param="id", status=404, code="request_not_found")


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    id: str
    prompts: list[Prompt]
    n: int = 1  # choices for each prompt
    format: Format | None = None
    logprobs: int | None = None  # how many top logprobs to return
    reasoning: Reasoning = field(default_factory=Reasoning)
    least_indent: int = 0  # llama-server's `n_indent`
    soft_seconds: float | None = None  # llama-server's `t_max_predict_ms`
    model: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # the `Sampling` fields that were given
    text_biases: list[TextBias] = field(default_factory=list)
    dry_breakers: list[str] | None = None
    post_sampling_probs: bool = False
    echoes: bool = False  # the reply begins with its prompt
    reports_progress: bool = False
    counts_only: bool = False  # a worker is asked only for the size of a prompt with images
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    prediction: Prediction | None = None
    token_origins: bool = False
    priority: Priority = "interactive"
    cache_prompt: bool = True
    cache_salt: str = ""  # narrows its cache scope to the requests with the same salt
    grace_seconds: float = 0.0  # how long it keeps running with no reader
    retention: float = 0.0  # seconds, used if it exceeds --retention
    conversation: bytes = b""  # to store for `retention` seconds, once the request is queued

    @property
    def ability(self) -> str:
        if not isinstance(prompt := self.prompts[0], Inputs):
            return COMPLETION
        return EMBEDDING if prompt.query is None else RERANK

    @property
    def generates(self) -> bool:
        return self.ability == COMPLETION

    @property
    def scores_prompt(self) -> bool:
        return self.echoes and self.logprobs is not None

    def to_job(
        self,
        tokens: list[int],
        card: ModelCard,
        defaults: dict[str, Any],
        predicted: Sequence[int] = (),
        grammar: str | None = None,
    ) -> Job:
        """Returns a job with every default filled in. `defaults` are the gateway's flags."""
        if not tokens:
            raise RequestError("The prompt has no tokens.", param=self.prompts[0].param)
        room = card.context_limit - len(tokens)
        if room < 1 and not self.counts_only:
            raise too_long(self.prompts[0], str(len(tokens)), card.context_limit)

        chosen: dict[str, Any] = {"seed": secrets.randbits(63)}
        chosen |= default_sampling(card, defaults) | self.sampling
        for window in ("repeat_last_n", "dry_penalty_last_n"):
            if chosen.get(window) == -1:
                chosen[window] = card.context_limit
        sampling = Sampling(**chosen)
        for token in (*sampling.logit_bias, *sampling.banned):
            if not 0 <= token < card.vocabulary_size:
                raise no_such_token("logit_bias", token, card.vocabulary_size)
        return Job(
            id=self.id,
            prompt=tokens,
            max_tokens=max(min(self.max_tokens or room, room), 1),
            sampling=sampling,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            prediction=list(predicted),
            token_origins=self.token_origins,
            is_background=self.priority == "background",
            grammar=grammar,
            logprobs=self.logprobs,
            least_indent=self.least_indent,
            soft_seconds=self.soft_seconds,
            post_sampling_probs=self.post_sampling_probs and self.logprobs is not None,
            scores_prompt=self.scores_prompt,
            reports_progress=self.reports_progress,
            counts_only=self.counts_only,
        )
