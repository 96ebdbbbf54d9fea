"""Writes vectors and scores in each API's form."""

import base64
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from common.protocol.card import EmbeddingCard
from gateway.dialects.embeddings.requests import EmbeddingBody, RerankBody
from gateway.dialects.fields import Json
from gateway.generation.reply import Reply

Rows = NDArray[np.float32]

_INT16_RANGE = 32760  # what llama.cpp scales to for `embd_normalize` 0


def embedding_entries(
    outputs: list[Rows], first_index: int, options: EmbeddingBody, card: EmbeddingCard
) -> list[Json]:
    """Returns llama-server's entry for each input's rows, in which `embedding` is an array."""
    norm = card.norm if options.embd_normalize is None else options.embd_normalize
    outputs = [rows[:, : options.dimensions] for rows in outputs]
    if card.pooling != "none":
        outputs = list(normalized(np.stack(outputs), norm))
    return [{"index": index, "embedding": rows} for index, rows in enumerate(outputs, first_index)]


def llama_entry(entry: Json) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(entry | {"embedding": entry["embedding"].tolist()}))


def openai_entry(entry: Json, encoding: str) -> msgspec.Raw:
    (vector,) = entry["embedding"]
    is_packed = encoding == "base64"
    value = base64.b64encode(vector.astype("<f4")).decode() if is_packed else vector.tolist()
    return msgspec.Raw(msgspec.json.encode({"object": "embedding", **entry, "embedding": value}))


def normalized(vectors: Rows, norm: int) -> Rows:
    """Scales vectors along their last axis, as --embd-normalize says. Zero stays zero."""
    if norm < 0:
        return vectors
    exact = vectors.astype(np.float64)
    lengths = np.linalg.norm(exact, norm or np.inf, axis=-1, keepdims=True)
    lengths /= 1 if norm else _INT16_RANGE
    scaled: Rows = (exact / np.where(lengths > 0, lengths, 1)).astype(np.float32)
    return scaled


def ranking(
    scores: Rows, texts: list[str], options: RerankBody, card: EmbeddingCard, reply: Reply
) -> Json | list[Json]:
    """Lists the best documents first. Equal ones keep their order."""
    order: list[int] = np.argsort(-scores, kind="stable")[: options.top_n].tolist()
    if not (options.raw_scores or card.gives_probabilities):
        scores = np.exp(-np.logaddexp(0, -scores))  # the sigmoid, with no overflow
    is_tei, results = options.documents is None, []
    for index in order:
        result: dict[str, Any] = {"index": index}
        result["score" if is_tei else "relevance_score"] = float(scores[index])
        if options.return_text or options.return_documents:
            text = {"text": texts[index]}
            result |= text if is_tei else {"document": text}
        results.append(result)
    return results if is_tei else {**envelope(reply), "results": results}


def envelope(reply: Reply) -> Json:
    usage = {"prompt_tokens": reply.prompt_tokens, "total_tokens": reply.prompt_tokens}
    return {"id": reply.id, "object": "list", "model": reply.model, "usage": usage}
