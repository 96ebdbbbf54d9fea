"""One model's life under `up`: its sizing, its worker's process, and its failures."""

import logging
import math
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

import msgspec
from redis import RedisError

from common.broker.up_side import Activity, UpBroker
from common.protocol.card import COMPLETION, EMBEDDING, RERANK
from common.protocol.listing import ListedModel, ModelState
from paceline.settings.precedence import merged
from paceline.settings.worker import WorkerSettings
from paceline.up.on_demand import sizing
from paceline.up.on_demand.policy import Phase, Room, Usage
from paceline.up.on_demand.shares import Size, share_of
from paceline.up.on_demand.sizing import Answer, Companion, Question, Refusal, Sizing
from paceline.up.on_demand.sources import Declared
from paceline.up.supervisor import Child, Supervisor, describe_exit
from worker.backend.llama.devices import HOST
from worker.backend.memory_plan import MIB

# After a failure, requests get its cause at once for this long, which doubles with each in a row.
# The first outlasts a gateway's request for the model, so only a new request has it tried again.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0
_DRAIN_SECONDS = "86400"
# Clients may learn a file's or a repository's name, but not the folders of an absolute path.
_FOLDERS = re.compile(r"(?<![\w:/.-])/[^:\n]*/")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    """What all of an `up`'s models share."""

    supervisor: Supervisor
    environment: Mapping[str, str]  # with none of a model's own settings
    cache: Path


@dataclass
class _Totals:
    loads: int = 0
    load_seconds: float = 0.0
    failures: int = 0


class Model:
    def __init__(self, declared: Declared, host: Host, before: "Model | None" = None) -> None:
        """`before` is the model of the same name that this one replaces."""
        self.name, self.usage = declared.name, Usage()
        self.wants_preload = declared.residence.preloads
        self.is_at_hand = sizing.is_at_hand(declared.settings, host.cache)
        self.is_companion = False
        self.sizing: Sizing | None = None
        self.size: Size | None = None  # its share
        self.sizer: Child | None = None
        self.worker_name: str | None = None
        self.error: str | None = None
        self.closed_at: float | None = None  # when an edit replaced or removed it
        self._host = host
        self._totals: _Totals = before._totals if before else _Totals()
        # Until it is sized, it has its predecessor's abilities, or those that its flags suggest.
        # A file on disk is sized within moments, so it needs no guess.
        suggested = () if self.is_at_hand else (_ability_by_flags(declared.settings),)
        self._suggested_abilities = (before and before.abilities) or suggested
        self._variables: dict[str, str] = {}
        self._worker: Child | None = None
        self._card_id: str | None = None
        self._ended = 0
        self._pause = self._retry_at = 0.0
        self.update(declared)

    def update(self, declared: Declared) -> None:
        """Takes the settings that need no new worker."""
        self.declared, residence = declared, declared.residence
        self.usage.idle_limit = residence.idle_seconds or math.inf
        self.usage.is_pinned = residence.is_pinned

    @property
    def abilities(self) -> tuple[str, ...]:
        if self.sizing:
            return self.sizing.abilities
        return () if self.error else self._suggested_abilities

    @property
    def is_due_for_sizing(self) -> bool:
        is_unread = self.is_at_hand and not self.error
        return not self.sizing and (
            bool(self.sizer) or is_unread or self.usage.wanted_at is not None
        )

    @property
    def is_starting(self) -> bool:
        """Whether it is on its way to being loaded, and waits for no other model to go."""
        is_fetching = self.usage.wanted_at is not None and not self.size
        return is_fetching or self.usage.phase == Phase.LOADING

    def is_failing(self, now: float) -> bool:
        return now < self._retry_at

    def listed(self, now: float, closed_state: ModelState | None = None) -> ListedModel:
        state = closed_state or self._state(now)
        size = self.size or (self.sizing and self.sizing.sizes[0])
        return ListedModel(
            name=self.name,
            state=state,
            aliases=self.declared.aliases,
            abilities=self.abilities,
            context_limit=size.context_limit if size else None,
            card_id=None if closed_state else self._card_id,
            memory=dict(self.usage.needs),
            error=self.error,
            **vars(self._totals),
        )

    def _state(self, now: float) -> ModelState:
        if self.is_failing(now):
            return "failed"
        if self.usage.phase == Phase.LOADED:
            return "loaded"
        if self.usage.phase == Phase.UNLOADING:
            return "unloading"
        if self.sizer and not self.is_at_hand:
            return "downloading"
        is_wanted = self.usage.wanted_at is not None and self.usage.may_displace
        if self.usage.phase == Phase.LOADING or (is_wanted and not self.size):
            return "loading"
        return "waiting" if is_wanted else "unloaded"

    def start_sizing(self, question: Question) -> None:
        answer_file = self._host.supervisor.folder / f"{token_hex(8)}.json"
        arguments = [sizing.__name__, msgspec.json.encode(question).decode(), str(answer_file)]
        self.sizer = self._start(f"the sizing of {self.name}", arguments, {})

    def check_sizing(self, now: float) -> None:
        if not self.sizer or (status := self.sizer.process.poll()) is None:
            return
        sizer, self.sizer = self.sizer, None
        self._host.supervisor.forget(sizer)
        answer: Answer = Refusal(describe_exit(sizer, status))
        with suppress(OSError, ValueError):
            path = Path(sizer.command[-1])
            answer = msgspec.json.decode(path.read_bytes(), type=Answer)
            path.unlink()
        if isinstance(answer, Refusal):
            self.fail(_FOLDERS.sub("", answer.message), now, answer.message)
        elif isinstance(answer, Companion):
            self.is_companion = True
        else:
            self.sizing, self.is_at_hand, self.error = answer, True, None

    def take_share(self, others: list[Usage], room: Room) -> None:
        assert self.sizing
        self.size, cache_bytes = share_of(self.sizing.sizes, others, room)
        needs, self._variables = dict(self.size.needs), dict(self.sizing.variables)
        if self.size.cells:
            self._variables["PACELINE_CTX_SIZE"] = str(self.size.cells)
        settings = self.declared.settings
        caches = COMPLETION in self.sizing.abilities and not settings.no_cache
        if caches and settings.cache_ram is None:
            self._variables["PACELINE_CACHE_RAM"] = str(cache_bytes // MIB)
            needs[HOST] += cache_bytes
        self.usage.needs = needs

    def load(self, now: float) -> None:
        log.info("loading %s", self.name)
        # No reply is cut short to unload its model. When `up` stops, it enforces --drain-timeout.
        variables = self._variables | {"PACELINE_DRAIN_TIMEOUT": _DRAIN_SECONDS}
        self._worker = self._start(f"the worker of {self.name}", ["paceline", "worker"], variables)
        if self._worker:
            self.usage.phase, self.usage.started_at, self.usage.wanted_at = Phase.LOADING, now, None
            self.wants_preload = False

    def unload(self, reason: str, now: float) -> None:
        assert self._worker
        log.info("unloading %s: %s", self.name, reason)
        self._worker.drain()
        self.usage.phase, self.usage.drained_at = Phase.UNLOADING, now

    def check_worker(self, broker: UpBroker, now: float) -> None:
        if not (worker := self._worker):
            return
        usage = self.usage
        if (status := worker.process.poll()) is None:
            if usage.phase == Phase.LOADING and (report := broker.report_of(worker.process.pid)):
                self.worker_name, self._card_id, self._ended = report.name, report.card_id, 0
                usage.phase, usage.loaded_at, usage.used_at = Phase.LOADED, now, now
                self.error, self._pause = None, 0.0
                self._totals.loads += 1
                self._totals.load_seconds += now - usage.started_at
                log.info("%s is loaded, after %.1f s", self.name, now - usage.started_at)
            return
        cause = describe_exit(worker, status)
        if usage.phase == Phase.LOADING:
            with suppress(RedisError):
                cause = broker.fault_of(worker.process.pid) or cause
            self.fail(cause, now)
        elif usage.phase == Phase.LOADED:
            log.warning("%s; it will be loaded again when a request wants it", cause)
        self._host.supervisor.forget(worker)
        self._worker, self.worker_name, usage.phase = None, None, Phase.UNLOADED

    def observe(self, activity: Activity | None, is_wanted: bool, now: float) -> None:
        """Takes in its worker's activity, and whether any request waits for it."""
        usage = self.usage
        is_active = activity is not None and (activity.held > 0 or activity.ended != self._ended)
        if is_active or (is_wanted and usage.phase == Phase.LOADED):
            usage.used_at, self._ended = now, activity.ended if activity else self._ended
        is_needed = is_wanted or usage.is_pinned
        can_load = usage.phase == Phase.UNLOADED and not (self.is_failing(now) or self.is_companion)
        if not (can_load and (is_needed or self.wants_preload)):
            usage.wanted_at = None
        elif usage.wanted_at is None or usage.may_displace != is_needed:
            usage.wanted_at, usage.may_displace = now, is_needed

    def fail(self, cause: str, now: float, in_full: str | None = None) -> None:
        """`cause` goes to clients, and `in_full`, which may name folders, to the log."""
        log.error("%s cannot be loaded: %s", self.name, in_full or cause)
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.error, self._retry_at = cause, now + self._pause
        self.usage.wanted_at, self.wants_preload = None, False
        self._totals.failures += 1

    def stop_sizing(self) -> None:
        if self.sizer:
            self.sizer.process.kill()
            self.sizer.process.wait()
            self._host.supervisor.forget(self.sizer)
            self.sizer = None

    def _start(self, name: str, arguments: list[str], variables: dict[str, str]) -> Child | None:
        own = merged(self.declared.recipe.variables, variables)
        command = [sys.executable, "-P", "-m", *arguments]
        child = Child(name, command, {**self._host.environment, **own}, restarts=False)
        try:
            self._host.supervisor.add(child)
        except (OSError, ValueError) as error:  # such as a setting that no variable can hold
            self.fail(f"{name} cannot be started: {error}", time.monotonic())
            return None
        return child


def _ability_by_flags(settings: WorkerSettings) -> str:
    return RERANK if settings.reranking else EMBEDDING if settings.embeds else COMPLETION
