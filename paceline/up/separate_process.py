"""Calls a function in a process of its own, so that the GPUs that it opens are free afterwards."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from common.errors import SetupError
from paceline.logs import set_up_logging
from paceline.settings.shared import LogSettings

_Result = TypeVar("_Result")


def call_separately(function: Callable[[], _Result], name: str, logs: LogSettings) -> _Result:
    """Returns the function's result, or raises its `SetupError`. Both must be picklable.
    `name` is that of the command, for the log."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin
        assert child.stdout
        pickle.dump((function, name, logs), child.stdin)
        child.stdin.flush()
        answer = child.stdout.read()
    if not answer:
        raise SetupError(f"the models' own process ended with status {child.returncode}")
    result: _Result | SetupError = pickle.loads(answer)
    if isinstance(result, SetupError):
        raise result
    return result


def _answer() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the answer
    function, name, logs = pickle.load(sys.stdin.buffer)
    set_up_logging(name, logs)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = function()
    except SetupError as error:
        result = error
    answers.write(pickle.dumps(result))
    answers.flush()
    logging.shutdown()
    os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)  # only the parent holds this pipe open
    os._exit(1)


if __name__ == "__main__":
    _answer()
