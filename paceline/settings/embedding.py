"""Declares the settings of a model that embeds or reranks, and applies them to its config."""

from dataclasses import dataclass, replace

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.kinds import POOLINGS, Pooling, is_encoder, pooling_of
from paceline.settings.flags import setting, switch
from paceline.settings.values import choice, number
from worker.config import DEFAULT_CELLS, Embedding, ModelConfig


@dataclass(frozen=True)
class EmbeddingSettings:
    """Embedding and reranking."""

    embedding: bool = switch(
        "--embeddings --embedding",
        "embed with a model that would otherwise generate; an embedding model needs no flag",
    )
    reranking: bool = switch(
        "--reranking --rerank", "the same as --embeddings --pooling rank; a reranker needs no flag"
    )
    pooling: Pooling | None = setting(
        "--pooling",
        "|".join(POOLINGS),
        choice(*POOLINGS),
        "how an input's hidden states become its embedding; by default as the model's file says",
    )
    attention: str | None = setting(
        "--attention",
        "causal|non-causal",
        choice("causal", "non-causal"),
        "the attention of an embedding model that is not an encoder; by default its own",
    )
    embedding_norm: int = setting(
        "--embd-normalize",
        "N",
        number(int, -1, 64),
        "scale each embedding to 1 in this p-norm; -1 for no scaling, 0 for the range of an int16",
        default="2",
    )

    @property
    def embeds(self) -> bool:
        return self.embedding or self.reranking

    @property
    def asked_pooling(self) -> Pooling | None:
        return "rank" if self.reranking else self.pooling


def as_embedder(
    settings: EmbeddingSettings, target: ModelConfig, cells: int | None
) -> ModelConfig | None:
    """Returns the config of a model that embeds or reranks, or None if it generates. `cells` is -c,
    or None for auto. The result's `cells` is the longest input."""
    header = GgufHeader.read(target.path)
    pooling = pooling_of(header, settings.asked_pooling, embeds=settings.embeds)
    if pooling is None:
        return None
    asked = None if settings.attention is None else settings.attention == "causal"
    if asked and is_encoder(header):
        raise SetupError(
            f"--attention causal cannot apply to {header.architecture}, which is an encoder"
        )
    is_causal = header.parameter("attention.causal", True) if asked is None else asked
    embedding = Embedding(
        pooling=pooling,
        norm=settings.embedding_norm,
        is_causal=asked,
        can_split=is_causal and not is_encoder(header) and pooling in ("last", "rank"),
    )
    return replace(target, embedding=embedding, cells=_longest_input(header, target, cells))


def _longest_input(header: GgufHeader, target: ModelConfig, cells: int | None) -> int:
    trained: int = header.parameter("context_length", DEFAULT_CELLS)
    # A position beyond a table of learnt ones would abort llama.cpp.
    has_table = any(tensor.name == "position_embd.weight" for tensor in header.tensors)
    if cells and target.is_stretched and not has_table:
        return cells
    return min(trained, DEFAULT_CELLS if cells is None else cells or trained)
