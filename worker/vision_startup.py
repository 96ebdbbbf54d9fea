"""Loads a worker's projector."""

import logging

from common.errors import SetupError
from common.model_file.samples import check_weights
from worker.backend.llama.model import LlamaModel
from worker.backend.llama.projector import LlamaProjector
from worker.config import WorkerConfig
from worker.engine.image_prefill import Vision

log = logging.getLogger(__name__)


def load_vision(config: WorkerConfig, target: LlamaModel, context_limit: int) -> Vision | None:
    """A projector that no flag has named is left out if it fails, since the model serves text."""
    if not (wanted := config.projector):
        return None
    try:
        check_weights(wanted.path)
        projector = LlamaProjector(wanted, config.target, target)
    except SetupError as error:
        if wanted.is_named:
            raise
        log.warning("%s will take no images: %s", config.model_name, error)
        return None
    target.close_first(projector.close)
    log.info("projector: %s on %s", wanted.path, projector.device)
    return Vision(projector, context_limit, wanted.cache_bytes)
