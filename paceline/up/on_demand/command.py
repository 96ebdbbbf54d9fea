"""What `paceline up` and `paceline plan` do when the settings name several models."""

import logging
import os
import time
from argparse import Namespace
from collections.abc import Mapping

from common.broker.connection import connect
from common.broker.up_side import UpBroker
from common.errors import SetupError
from common.protocol.listing import ListedModel
from paceline.settings.config_file import read_models
from paceline.settings.flags import flags_of, resolve
from paceline.settings.precedence import merged
from paceline.settings.several_models import ResidenceSettings, SeveralModelsSettings
from paceline.settings.shared import CacheSettings, LogSettings
from paceline.settings.worker import UpSettings
from paceline.up.on_demand.model import Host
from paceline.up.on_demand.roster import Roster
from paceline.up.on_demand.sources import MODEL_FLAGS, MODEL_VARIABLES, Sources
from paceline.up.on_demand.swapper import Swapper
from paceline.up.stack import Started
from paceline.up.supervisor import Supervisor
from worker.backend.memory_plan import MIB

# Each worker has all cores, since usually only one is busy. By default OpenMP's threads spin for
# milliseconds at each barrier, on a core that another worker may need.
# A thousand spins take about 25 us.
_SPINS = "1000"

log = logging.getLogger(__name__)


def sources_of(arguments: Namespace) -> Sources | None:
    """Returns None if the settings have neither a folder nor a list of models."""
    config = resolve(LogSettings, arguments).config
    folder = resolve(SeveralModelsSettings, arguments).folder
    if not (folder or (config and read_models(config, MODEL_FLAGS))):
        for name, flag in (flags_of(SeveralModelsSettings) | flags_of(ResidenceSettings)).items():
            if getattr(arguments, name) or os.environ.get(flag.variable):
                log.warning("%s is ignored: a lone model stays loaded; see --models-dir", flag.long)
        return None
    if resolve(UpSettings, arguments).workers > 1:
        raise SetupError("each of several models gets one worker, so leave out --workers")
    return Sources(config, folder, arguments.overrides_of_file)


def start_swapper(sources: Sources, arguments: Namespace, started: Started) -> str:
    """Sizes the models, starts the gateway, and loads the models that are pinned or preloaded."""
    roster = _roster(sources, arguments, started.supervisor, started.environment)
    swapper = Swapper(roster, UpBroker(connect(started.redis_url)))
    started.on_exit.callback(swapper.close)
    started.supervisor.tick = swapper.tick
    # Clients keep the first list of models that they get, so the gateway must have all of it.
    started.supervisor.keep_running(until=lambda: roster.is_sized)
    started.start_gateway()
    started.supervisor.keep_running(until=lambda: swapper.has_settled)
    return f"{_describe(roster)}\n\n"


def show_plans(sources: Sources, arguments: Namespace) -> None:
    """Prints what each model at hand would take."""
    given = merged(*arguments.overrides_of_file)
    with Supervisor(0) as supervisor:
        roster = _roster(sources, arguments, supervisor, os.environ | given)
        supervisor.tick = lambda: roster.update(time.monotonic())
        supervisor.keep_running(until=lambda: roster.is_sized)
        print(_describe(roster))
    if any(model.error for model in roster.models.values()):
        raise SystemExit(1)


def _roster(
    sources: Sources, arguments: Namespace, supervisor: Supervisor, environment: Mapping[str, str]
) -> Roster:
    shared = {name: text for name, text in environment.items() if name not in MODEL_VARIABLES}
    settings = resolve(SeveralModelsSettings, arguments)
    if settings.most_models != 1 and "OMP_WAIT_POLICY" not in shared:
        shared.setdefault("GOMP_SPINCOUNT", _SPINS)
    host = Host(supervisor, shared, resolve(CacheSettings, arguments).cache)
    return Roster(sources, settings, host)


def _describe(roster: Roster) -> str:
    lines = [f"Models are loaded on demand, within {_mib(roster.whole_room.capacity)}:", ""]
    models = [model.listed(0) for model in roster.models.values() if not model.is_companion]
    width = max((len(model.name) for model in models), default=0)
    lines += (f"  {model.name:{width}}  {_summary(model)}" for model in models)
    return "\n".join(lines if models else [*lines, "  There are none so far."])


def _summary(model: ListedModel) -> str:
    if model.error:
        return f"cannot be loaded: {model.error}"
    if not model.memory:
        return "is fetched when it is first wanted"
    abilities = " and ".join(model.abilities)
    return f"{abilities}, a context of {model.context_limit}, {_mib(model.memory)}"


def _mib(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{size / MIB:,.0f} MiB on {name}" for name, size in sizes.items())
