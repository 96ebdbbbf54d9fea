"""Loads a target's trained head. Whatever goes wrong, the worker serves without it."""

import logging
import time
from contextlib import ExitStack, closing
from typing import cast

from common.errors import SetupError
from common.model_file.samples import check_weights
from worker.backend.head import Head
from worker.backend.llama.heads.kinds import HEAD_CLASSES
from worker.backend.llama.model import LlamaModel
from worker.config import HeadConfig
from worker.speculation.heads.headed_model import HeadedModel

log = logging.getLogger(__name__)


def load_head(config: HeadConfig, target: LlamaModel, max_length: int) -> HeadedModel | None:
    """Returns the target with its head, or None after a warning if that cannot be loaded."""
    try:
        model = attach_head(config, target, max_length)
    except SetupError as error:
        warn_unused(config, error)
        return None
    path, head = config.model.path, model.follower.head
    where = "in the target's file" if path == target.opened.path else path
    log.info("%s head: %s, up to %d tokens a draft", head.name, where, head.max_length)
    return model


def attach_head(config: HeadConfig, target: LlamaModel, max_length: int) -> HeadedModel:
    """Returns the target with its head, which is closed with it."""
    if config.model.path != target.opened.path:
        check_weights(config.model.path)
    try:
        with ExitStack() as on_failure:
            head = HEAD_CLASSES[config.kind](config.model, target, max_length)
            on_failure.enter_context(closing(head))
            model = HeadedModel(target, cast(Head, head), time.perf_counter, config.model.sequences)
            target.close_first(on_failure.pop_all().close)
    except RuntimeError as error:
        raise SetupError(str(error)) from None
    return model


def warn_unused(config: HeadConfig, error: Exception) -> None:
    log.warning("the %s head is not used: %s", config.kind, " ".join(str(error).split()))
