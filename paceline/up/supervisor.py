"""Keeps child processes running, and makes sure that none outlives its supervisor."""

import logging
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from common.errors import SetupError

# A command that exits with this has already said why, in one line.
SETUP_ERROR_STATUS = 2

_POLL_SECONDS, _TICK_SECONDS = 0.05, 0.1
_STOP_SECONDS = 5.0
_STAGES = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 30.0
_STABLE_SECONDS = 30.0

# All children share a process group with this shell. It waits on a pipe that only the supervisor
# holds open, so it wakes however the supervisor ends, even by SIGKILL, and kills the group.
_REAPER = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$FOLDER"; kill -s KILL 0'

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """The supervisor was asked to stop."""


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    environment: dict[str, str]
    pass_fds: Sequence[int] = ()
    stage: int = 1  # lower ones are stopped first
    restarts: bool = True
    process: subprocess.Popen[bytes] = field(init=False)
    started_at: float = 0.0
    restart_at: float | None = None
    delay: float = _FIRST_DELAY
    is_draining: bool = False

    def drain(self) -> None:
        """Sends SIGTERM, once: a second would end the replies that it is finishing."""
        if not self.is_draining:
            self.is_draining = True
            self.process.terminate()


class Supervisor:
    def __init__(self, drain_seconds: float) -> None:
        """After a SIGTERM or SIGHUP, each child may take this long to finish its work."""
        self._drain_seconds = drain_seconds
        # If set, it is called ten times a second, for as long as the first stage runs.
        self.tick: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="paceline-"))
        self._children: list[Child] = []
        self._interrupts: list[int] = []
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER],
            stdin=subprocess.PIPE,
            env={"PATH": os.environ.get("PATH", os.defpath), "FOLDER": str(self.folder)},
            process_group=0,
        )
        # Every signal, a child's death included, wakes `_wait` through this pipe.
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                signal.signal(number, lambda received, _: self._interrupts.append(received))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._interrupts:
            name = signal.Signals(self._interrupts[0]).name
            when = f"once open replies end, or in {self._drain_seconds:g} s"
            log.info("got %s: stopping %s", name, when if self._is_draining() else "now")
        # Children stop in stages, so that each can use those it depends on while it shuts down.
        for stage in range(_STAGES):
            children = [child for child in self._children if child.stage == stage]
            if self._is_draining():
                self._stop(children, signal.SIGTERM, self._drain_seconds + _STOP_SECONDS)
            self.tick = None
            self._stop(children, signal.SIGINT, _STOP_SECONDS)
        self._reaper.communicate()
        for child in self._children:
            child.process.kill()
            child.process.wait()
        return isinstance(error, Interrupted)

    def start(self, child: Child, is_ready: Callable[[], bool]) -> None:
        """Starts a child and waits until it is ready. Dying before that is a failure to start."""
        self.add(child)
        while not is_ready():
            if (status := child.process.poll()) == SETUP_ERROR_STATUS:
                raise SystemExit(status)
            if status is not None:
                raise SetupError(f"{describe_exit(child, status)} while starting")
            self._restart_exited([each for each in self._children if each is not child])
            if self.tick:
                self.tick()
            self._wait(_POLL_SECONDS)

    def add(self, child: Child) -> None:
        self._spawn(child)
        self._children.append(child)

    def forget(self, child: Child) -> None:
        """Call it once a child that is not restarted has exited."""
        self._children.remove(child)

    def keep_running(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            seconds = self._restart_exited(self._children)
            if self.tick:
                self.tick()
            self._wait(_TICK_SECONDS if self.tick else seconds)

    def _is_draining(self) -> bool:
        """Whether to let children finish: after one SIGTERM or SIGHUP, and no other signal."""
        return self._interrupts in ([signal.SIGTERM], [signal.SIGHUP])

    def _stop(self, children: list[Child], number: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for child in children:
            if number == signal.SIGTERM:
                child.drain()
            else:
                child.process.send_signal(number)
        while any(child.process.poll() is None for child in children):
            is_cut_short = number == signal.SIGTERM and not self._is_draining()
            if is_cut_short or time.monotonic() > deadline:
                return
            if self.tick:  # requests that wait for a model are open replies too
                self.tick()
            time.sleep(_POLL_SECONDS)

    def _spawn(self, child: Child) -> None:
        child.process = subprocess.Popen(
            child.command,
            stdin=subprocess.DEVNULL,
            env=child.environment,
            pass_fds=child.pass_fds,
            process_group=self._reaper.pid,
        )
        child.started_at, child.restart_at = time.monotonic(), None

    def _restart_exited(self, children: list[Child]) -> float | None:
        """Restarts children with exponential backoff. Returns the time until the next is due."""
        now = time.monotonic()
        for child in (each for each in children if each.restarts):
            if child.restart_at is None and (status := child.process.poll()) is not None:
                was_stable = now - child.started_at > _STABLE_SECONDS
                child.delay = _FIRST_DELAY if was_stable else min(2 * child.delay, _LONGEST_DELAY)
                child.restart_at = now + child.delay
                log.warning("%s; restarting in %.1f s", describe_exit(child, status), child.delay)
            if child.restart_at is not None and child.restart_at <= now:
                self._spawn(child)
        return min((c.restart_at - now for c in children if c.restart_at is not None), default=None)

    def _wait(self, seconds: float | None) -> None:
        if not self._interrupts and select.select([self._signals], [], [], seconds)[0]:
            os.read(self._signals, 1024)
        if self._interrupts:
            raise Interrupted


def describe_exit(child: Child, status: int) -> str:
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"{child.name} {how}"
