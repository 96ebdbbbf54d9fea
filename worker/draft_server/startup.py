"""Builds a draft server's engine: loads its model and measures it."""

import logging
from dataclasses import replace
from pathlib import Path

from common.errors import SetupError
from common.host.naming import new_name
from worker.backend.llama import kernels
from worker.config import ModelConfig
from worker.costs.calibration import FINE_SIZES
from worker.draft_server.engine import DraftEngine
from worker.kv.cache import PrefixCache
from worker.startup import describe_model, load_checked, measured_pool

log = logging.getLogger(__name__)


def load(config: ModelConfig, model_name: str, slots: int, costs_folder: Path) -> DraftEngine:
    model = load_checked(replace(config, swa_full=True))  # a tree's branches roll back any way
    if model.memory.limits.is_recurrent:
        raise SetupError(
            f"{config.path} is recurrent, and a drafter's tree would need a state for each of its "
            "tokens; give it to the workers with -md instead"
        )
    log.info("draft model: %s", describe_model(config, model))
    log.info("%s", kernels.describe(config.placement, model.repacked_bytes))
    pool = measured_pool(model, costs_folder, FINE_SIZES)
    engine = DraftEngine(new_name(), model_name, PrefixCache(pool), slots)
    milliseconds = 1000 * engine.step_seconds
    log.info("%s: %d slots, %.1f ms per draft token", engine.name, slots, milliseconds)
    return engine
