"""Makes the choices of `up`'s workers that depend on the memory that they share.

Choosing alone, the first workers would take the memory that the last ones need. A worker gets its
choices as variables, so it has the same ones after a restart.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from paceline.memory_report import make_plan
from paceline.pair.auto_draft import with_best_draft
from paceline.settings.build_worker_config import draft_config, worker_config
from paceline.settings.flags import flags_of
from paceline.settings.worker import WorkerSettings
from worker.backend.fit.choice import Choice
from worker.config import WorkerConfig

log = logging.getLogger(__name__)


def joint_choices(workers: Sequence[WorkerSettings], cache: Path) -> list[dict[str, str]]:
    """Fetches the models, and returns each worker's variables. A lone worker chooses by itself."""
    config = worker_config(workers[0], cache)
    if len(workers) == 1:
        return [{}]
    drafted = with_best_draft(config, workers, cache)
    shared, draft = settled_variables(workers[0], drafted), drafted.draft
    by_devices: dict[object, Choice] = {}
    for index, each in enumerate(workers):
        if (key := (each.devices, each.rpc_servers)) not in by_devices:
            own = worker_config(each, cache) if index else config
            own = replace(own, draft=draft and draft_config(each, own.target, draft.path))
            by_devices[key] = make_plan(own, workers, index, remembers=True).choice
    choices = [by_devices[each.devices, each.rpc_servers] for each in workers]
    if not all(choice.repacks for choice in choices):
        log.warning("repacked weights would not fit %d times, so --no-repack is on", len(workers))
        shared["PACELINE_NO_REPACK"] = "true"
    for number, choice in enumerate(choices, 1):
        if choice.flags:
            log.info("worker %d is fitted to the free memory: %s", number, choice)
    return [shared | variables_of_choice(choice) for choice in choices]


def settled_variables(settings: WorkerSettings, config: WorkerConfig) -> dict[str, str]:
    """Keeps a worker from fitting itself, and from choosing again under `-md auto`."""
    variables = {"PACELINE_FIT": "off"}
    if settings.draft_reference == "auto" and not config.head:  # a worker finds the same head
        variables["PACELINE_MODEL_DRAFT"] = str(config.draft.path) if config.draft else "none"
    return variables


def variables_of_choice(choice: Choice) -> dict[str, str]:
    flags = flags_of(WorkerSettings).values()
    variables = {spelling: flag.variable for flag in flags for spelling in flag.spellings}
    return {variables[flag]: value or "true" for flag, value in choice.flags.items()}
