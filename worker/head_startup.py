"""Loads a target's trained head. Whatever goes wrong, the worker serves without it."""

import logging
import time
from contextlib import ExitStack, closing
from typing import cast

from common.errors import SetupError
from common.model_file.samples import SampledModel
from worker.backend.head import Head
from worker.backend.llama.heads.kinds import HEAD_CLASSES
from worker.backend.llama.model import LlamaModel
from worker.config import HeadConfig
from worker.speculation.heads.headed_model import HeadedModel

log = logging.getLogger(__name__)


def load_head(config: HeadConfig, target: LlamaModel, max_length: int) -> HeadedModel | None:
    """Returns the target with its head, which is closed with it. Or it logs why it cannot."""
    path = config.model.path
    try:
        if path != target.opened.path and (tensor := SampledModel(path).damaged_tensor()):
            raise SetupError(f"{path} is damaged: {tensor} has values that are not numbers")
        with ExitStack() as on_failure:
            head = HEAD_CLASSES[config.kind](config.model, target, max_length)
            on_failure.enter_context(closing(head))
            model = HeadedModel(target, cast(Head, head), time.perf_counter, config.model.sequences)
            target.close_first(on_failure.pop_all())
    except (SetupError, RuntimeError) as error:
        warn_unused(config, error)
        return None
    where = "in the target's file" if path == target.opened.path else path
    log.info("%s head: %s, up to %d tokens a draft", head.name, where, head.max_length)
    return model


def warn_unused(config: HeadConfig, error: Exception) -> None:
    log.warning("the %s head is not used: %s", config.kind, " ".join(str(error).split()))
