"""Tells from a GGUF header whether a model generates text, embeds it or reranks it."""

from typing import Literal, get_args

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader

Pooling = Literal["none", "mean", "cls", "last", "rank"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # in the order of llama.cpp's numbers

# These architectures cannot generate, whatever their files say.
_ENCODERS = frozenset(
    {
        *("bert", "jina-bert-v2", "jina-bert-v3", "nomic-bert", "nomic-bert-moe", "neo-bert"),
        *("modern-bert", "eurobert", "gemma-embedding", "gemma-embedding2", "llama-embed"),
        "t5encoder",
    }
)


def pooling_of(
    header: GgufHeader, asked: Pooling | None = None, *, embeds: bool = False
) -> Pooling | None:
    """Returns how a model's hidden states become its output, or None if it generates text.
    `asked` and `embeds` are --pooling and --embeddings. As in llama-server, the first alone does
    not keep a model from generating."""
    own = _own_pooling(header)
    if not (own or embeds):
        return None
    if asked == "rank" and own != "rank":
        raise SetupError("the model cannot rerank, since its file has no classifier")
    return asked or own or "last"


def is_encoder(header: GgufHeader) -> bool:
    return header.architecture in _ENCODERS


def _own_pooling(header: GgufHeader) -> Pooling | None:
    number = header.parameter("pooling_type", 0)
    named = POOLINGS[number] if 0 < number < len(POOLINGS) else None
    if not is_encoder(header):
        return named
    # The converter names no pooling for a cross-encoder. For a bare encoder, sentence-transformers
    # takes the mean.
    return "rank" if _has_classifier(header) else named or "mean"


def _has_classifier(header: GgufHeader) -> bool:
    """A square `cls` alone is no classifier, but what is left of a masked language model's head."""
    return any(
        name == "cls.output.weight" or (name == "cls.weight" and shape[1:] in ((), (1,)))
        for name, shape, *_ in header.tensors
    )
