"""Loads and checks a model that embeds or reranks, and makes its card."""

import logging
from contextlib import ExitStack, closing

from msgspec.structs import replace

from common.model_file.gguf_header import GgufHeader
from common.model_file.samples import check_weights
from common.protocol.card import EmbeddingCard, ModelCard, ability_of
from worker.backend.llama.embedder import LlamaEmbedder
from worker.config import WorkerConfig
from worker.embedding.engine import EmbeddingParts, check_embedder

_SOFTMAX_ARCHITECTURES = ("qwen3", "qwen3vl")  # llama.cpp turns their scores into probabilities

log = logging.getLogger(__name__)


def load_embedder(config: WorkerConfig) -> tuple[EmbeddingParts, ModelCard]:
    target, path = config.target, config.target.path
    header = GgufHeader.read(path)
    check_weights(path, header)
    with ExitStack() as on_failure:
        model = on_failure.enter_context(closing(LlamaEmbedder(target, header)))
        check_embedder(model, path.name)
        on_failure.pop_all()
    card = _card(config, header, model.size)
    assert card.embedding is not None
    pooling = card.embedding.pooling
    log.info(
        "%s on %s, %d threads: %s, for inputs of up to %d tokens, %d tokens a batch",
        *(path, ", ".join(model.device_names), target.threads),
        "a reranker" if pooling == "rank" else f"{model.size} dimensions, {pooling} pooling",
        *(model.longest_input, model.batch_size),
    )
    if pooling == "rank" and _lacks_pooler(header):
        log.warning(
            "%s lacks BERT's pooler, which llama.cpp's converter drops, so its scores are not the "
            "model's own: give -hf the original repository, to have it converted with one",
            path.name,
        )
    return EmbeddingParts(model=model, slot_count=target.sequences), card


def _card(config: WorkerConfig, header: GgufHeader, size: int) -> ModelCard:
    embedding = config.target.embedding
    assert embedding is not None
    card = ModelCard.of(config.model_name, header, config.target.cells)
    template = config.chat_template or header.get("tokenizer.chat_template.rerank")
    is_for_pairs = embedding.pooling == "rank" and "{document}" in (template or "")
    has_softmax = header.architecture in _SOFTMAX_ARCHITECTURES
    return replace(
        card,
        # Workers of one name that differ in this must not share the jobs of a request.
        queue=f"{card.queue}-{embedding.pooling}{size}",
        aliases=config.aliases,
        abilities=(ability_of(embedding.pooling),),
        embedding=EmbeddingCard(embedding.pooling, size, embedding.norm, has_softmax),
        chat_template=template if is_for_pairs else None,
        tool_template=None,
    )


def _lacks_pooler(header: GgufHeader) -> bool:
    names = {tensor.name for tensor in header.tensors}
    return header.architecture == "bert" and "cls.weight" not in names
