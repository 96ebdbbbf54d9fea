"""`paceline check`: writes the models, inspects them on the devices, and races the servers."""

import logging
import os
import shutil
import signal
import sysconfig
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from common.errors import SetupError
from paceline.check.inspection import inspect
from paceline.check.race import PROMPT_WORDS, Workload, race
from paceline.check.random_models import SHAPES, words, write_model
from paceline.check.results import SLOT_COUNTS, Report
from paceline.check.tables import show
from paceline.settings.check import CheckedDeviceSettings, CheckSettings
from paceline.settings.flags import Flag, flags_of, resolve
from paceline.settings.shared import CacheSettings, LogSettings
from paceline.settings.worker import WorkerSettings
from paceline.up.redis_server import find_redis_server
from paceline.up.separate_process import call_separately

_REPORT_FORMAT = 1
_SPARE_CELLS = 24  # for each slot: its draft, and its prompt's first token
# Stop's replies have no limit, and a tiny model must not fill the pool before they are stopped.
_MIN_CELLS = 4096
_SETTINGS = "PACELINE_", "LLAMA_ARG_", "LLAMA_API_KEY"

log = logging.getLogger(__name__)


def run_check(arguments: Namespace) -> None:
    settings, cache = resolve(CheckSettings, arguments), resolve(CacheSettings, arguments).cache
    given, llama_server = _device_flags(arguments), _llama_server(settings.llama_server)
    logs = resolve(LogSettings, arguments)
    find_redis_server()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _unwind)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Not under /tmp, which is often too small, or takes memory.
        with tempfile.TemporaryDirectory(prefix="check-", dir=cache) as folder:
            report = _check(settings, given, llama_server, Path(folder), logs)
    except OSError as error:
        raise SetupError(f"cannot check in {cache}: {error}") from None
    if settings.json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        show(report)
    if failed := [finding.name for finding in report.findings if not finding.has_passed]:
        raise SystemExit(f"paceline: these checks failed: {'; '.join(failed)}")


def _check(
    settings: CheckSettings,
    given: dict[Flag, str],
    llama_server: Path | None,
    folder: Path,
    logs: LogSettings,
) -> Report:
    target, draft = folder / "target.gguf", folder / "draft.gguf"
    target_shape, draft_shape = SHAPES[settings.size]
    log.info("writing models of random weights in %s", folder)
    write_model(target, target_shape)
    write_model(draft, draft_shape, settings.draft_accuracy)

    # No other setting may reach the servers: with a Redis's URL, they would join a real fleet.
    for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
        del os.environ[name]
    os.environ[flags_of(CacheSettings)["cache_dir"].variable] = str(folder)
    slots, flags = max(SLOT_COUNTS), flags_of(WorkerSettings)
    cells = max(slots * (PROMPT_WORDS + settings.max_tokens + _SPARE_CELLS), _MIN_CELLS)
    given |= {flags["model"]: str(target), flags["slots"]: str(slots), flags["cells"]: str(cells)}

    log.info("loading them, and timing passes and steps")
    with_draft = given | {flags["draft_model"]: str(draft)}
    variables = {flag.variable: text for flag, text in with_draft.items()}
    inspecting = partial(inspect, variables, folder, settings.max_tokens)
    inspection = call_separately(inspecting, "check", logs)
    common = [word for flag, text in given.items() for word in (flag.spellings[0], text)]
    workload = Workload(words(target_shape), settings.max_tokens, settings.seconds)
    result = race(common, draft, llama_server, workload)
    return Report(_REPORT_FORMAT, settings.size, settings.draft_accuracy, inspection, result)


def _device_flags(arguments: Namespace) -> dict[Flag, str]:
    """Returns the text of each flag for the servers that was given, in any way."""
    resolve(CheckedDeviceSettings, arguments)  # refuses bad values before the models are written
    flags = flags_of(CheckedDeviceSettings).items()
    texts = {flag: getattr(arguments, name) or os.getenv(flag.variable) for name, flag in flags}
    return {flag: text for flag, text in texts.items() if text}


def _llama_server(given: Path | None) -> Path | None:
    if given and not shutil.which(given.absolute()):
        raise SetupError(f"--llama-server {given} is not a program")
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    found = given or shutil.which("llama-server", path=folders)
    return Path(found).absolute() if found else None


def _unwind(number: int, frame: object) -> NoReturn:
    """Leaves by an exception, so that the servers are stopped and the models removed."""
    raise SystemExit(128 + number)
