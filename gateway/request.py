"""A request as the gateway sees it, whatever API it came in, and its completion into a job."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from common.broker.gateway_side import Priority
from common.card import ModelCard
from common.errors import RequestError
from common.messages import Job, Sampling

REQUEST_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")

# For what neither the request, the gateway's flags nor the model's file sets.
FALLBACK_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class ChatPrompt(msgspec.Struct, frozen=True, tag=True):
    messages: list[dict[str, str]]  # `role` and `content`, and perhaps `name` or `tool_call_id`


class RawPrompt(msgspec.Struct, frozen=True, tag=True):
    text: str


class Prediction(msgspec.Struct, frozen=True, tag=True):
    """What the caller expects much of the reply to be."""

    text: str


Prompt = ChatPrompt | RawPrompt
Text = Prompt | Prediction


def field_of(text: Text) -> str:
    return {ChatPrompt: "messages", RawPrompt: "prompt", Prediction: "prediction"}[type(text)]


def too_long(prompt: Prompt, count: str, limit: int) -> RequestError:
    return RequestError(
        f"The prompt has {count} tokens, but the context holds {limit}, reply included.",
        param=field_of(prompt),
        code="context_length_exceeded",
    )


def request_not_found() -> RequestError:
    message = "No request has this id, or it ended too long ago."
    return RequestError(message, param="id", status=404, code="request_not_found")


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    id: str
    prompt: Prompt
    model: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # the `Sampling` fields that were given
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    prediction: Prediction | None = None
    token_origins: bool = False
    priority: Priority = "interactive"
    cache_prompt: bool = True
    grace_seconds: float = 0.0  # how long it goes on with no reader

    def to_job(
        self,
        tokens: list[int],
        card: ModelCard,
        defaults: dict[str, float],
        predicted: Sequence[int] = (),
    ) -> Job:
        """Fills in every default. `defaults` are the gateway's own sampling flags."""
        if not tokens:
            raise RequestError("The prompt has no tokens.", param=field_of(self.prompt))
        room = card.context_limit - len(tokens)
        if room < 1:
            raise too_long(self.prompt, str(len(tokens)), card.context_limit)

        chosen: dict[str, Any] = {"seed": secrets.randbits(63)}
        chosen |= FALLBACK_SAMPLING | card.recommended_sampling | defaults | self.sampling
        if chosen.get("repeat_last_n") == -1:
            chosen["repeat_last_n"] = card.context_limit
        sampling = Sampling(**chosen)
        for token in (*sampling.logit_bias, *sampling.banned):
            if not 0 <= token < card.vocabulary_size:
                raise RequestError(
                    f"`logit_bias` has token {token}, but ids run from 0 to "
                    f"{card.vocabulary_size - 1}.",
                    param="logit_bias",
                )
        return Job(
            id=self.id,
            prompt=tokens,
            max_tokens=min(self.max_tokens or room, room),
            sampling=sampling,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            prediction=list(predicted),
            token_origins=self.token_origins,
            is_background=self.priority == "background",
        )
