"""Runs a long native call in slices of time, in turn with its caller.

Encoding one large image can take a CPU minutes. In one piece it would hold up every reply and Stop.
Beside the decode loop, its threads would fight the model's for the cores. So it runs on a thread
that is parked, inside a callback of the native code, whenever the caller is not waiting for it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class TimeSliced(Generic[T]):
    def __init__(self, work: Callable[[Callable[[], bool]], Iterator[T]]) -> None:
        """`work` is given a function to call often. That parks it once its slice is over, and
        returns whether it should go on."""
        self._slices = SimpleQueue[float | None]()  # their deadlines, and then None to stop
        self._results = SimpleQueue[T | Exception | None]()
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
        self._thread.start()

    def advance(self, seconds: float) -> T | None:
        """Lets the work run. Returns its next item, or None if the time was up first."""
        self._slices.put(time.monotonic() + seconds)
        if isinstance(result := self._results.get(), Exception):
            raise result
        return result

    def close(self) -> None:
        self._slices.put(None)
        self._thread.join()

    def _run(self, work: Callable[[Callable[[], bool]], Iterator[T]]) -> None:
        self._deadline = self._slices.get()
        try:
            for item in work(self._may_go_on) if self._deadline is not None else ():
                if not self._hand_over(item):
                    break
        except Exception as error:
            self._results.put(error)

    def _may_go_on(self) -> bool:
        is_within_slice = self._deadline is not None and time.monotonic() < self._deadline
        return is_within_slice or self._hand_over(None)

    def _hand_over(self, item: T | None) -> bool:
        """Ends a slice, and waits for the next. Returns whether one came."""
        if self._deadline is not None:
            self._results.put(item)
            self._deadline = self._slices.get()
        return self._deadline is not None
