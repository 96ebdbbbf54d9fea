"""The model card: all that a gateway needs to prepare requests for a model, without its weights."""

import hashlib
import re

import msgspec

from common.model_file.gguf_header import GgufHeader
from common.model_file.kinds import Pooling
from common.protocol.messages import Message

QUEUE_PREFIX = "paceline-"
# What a model can do. The first three are Ollama's words.
COMPLETION, VISION, EMBEDDING, RERANK = "completion", "vision", "embedding", "rerank"

_RECOMMENDED_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
_RECOMMENDED_XTC = {
    "xtc_probability": "general.sampling.xtc_probability",
    "xtc_threshold": "general.sampling.xtc_threshold",
}


def ability_of(pooling: Pooling) -> str:
    return RERANK if pooling == "rank" else EMBEDDING


class EmbeddingCard(msgspec.Struct, frozen=True):
    """What a model that embeds or reranks gives for an input."""

    pooling: Pooling
    size: int  # of a vector, or 1 for a reranker's score
    norm: int = 2  # --embd-normalize
    gives_probabilities: bool = False  # a reranker's scores are otherwise logits


class ModelCard(Message, frozen=True, kw_only=True):
    name: str
    queue: str
    context_limit: int
    vocabulary_size: int
    chat_template: str | None
    recommended_sampling: dict[str, int | float]
    header: bytes
    tool_template: str | None = None  # some models have a second one, for requests with tools
    aliases: tuple[str, ...] = ()  # other names that reach the model
    # Apart from the rest, since a gateway of an earlier release fails on a field that it lacks.
    recommended_xtc: dict[str, float] = msgspec.field(default_factory=dict)
    abilities: tuple[str, ...] = (COMPLETION,)
    # With this, `chat_template` is a reranker's text around {query} and {document}, if it has one.
    embedding: EmbeddingCard | None = None

    @classmethod
    def of(
        cls, name: str, header: GgufHeader, context_limit: int, template: str | None = None
    ) -> "ModelCard":
        """Builds a model's card from its header. A `template` replaces the model's own."""
        # The name's hash keeps two names apart that differ only in characters replaced here.
        slug = re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-")
        name_hash = hashlib.sha256(name.encode()).hexdigest()[:4]
        return cls(
            name=name,
            queue=f"{QUEUE_PREFIX}{slug}-{name_hash}-{header.vocabulary_hash()}",
            context_limit=context_limit,
            vocabulary_size=len(header.get("tokenizer.ggml.tokens", [])),
            chat_template=template or header.get("tokenizer.chat_template"),
            recommended_sampling=_values(header, _RECOMMENDED_SAMPLING),
            recommended_xtc=_values(header, _RECOMMENDED_XTC),
            header=header.to_bytes(),
            tool_template=None if template else header.get("tokenizer.chat_template.tool_use"),
        )

    def pack(self) -> tuple[str, bytes]:
        """The card's id and stored form: MessagePack, since the header is megabytes of binary."""
        packed = msgspec.msgpack.encode(self)
        return hashlib.sha256(packed).hexdigest()[:24], packed

    @classmethod
    def unpack(cls, packed: bytes) -> "ModelCard":
        return msgspec.msgpack.decode(packed, type=cls)


def _values(header: GgufHeader, keys: dict[str, str]) -> dict[str, int | float]:
    return {field: header.get(key) for field, key in keys.items() if key in header.entries}
