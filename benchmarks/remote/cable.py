"""A link between two network namespaces that delays every IP packet, and counts their bytes.

It is a pair of TUN devices, since not every kernel has netem.
"""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def namespace(name: str) -> Iterator[str]:
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


class Cable:
    def __init__(self, device: str, ends: dict[str, str], round_trip: float) -> None:
        """`ends` has the address in each of two namespaces."""
        self.carried_bytes = 0
        self._delay = round_trip / 2
        self._stack = ExitStack()
        self._ends = []
        for (space, address), other in zip(ends.items(), reversed(ends.values()), strict=True):
            end = os.open("/dev/net/tun", os.O_RDWR)
            self._stack.callback(os.close, end)
            fcntl.ioctl(
                end, _TUNSETIFF, struct.pack("16sH", device.encode(), _IFF_TUN | _IFF_NO_PI)
            )
            ip("link", "set", device, "netns", space)
            ip("-n", space, "address", "add", address, "peer", other, "dev", device)
            ip("-n", space, "link", "set", device, "up")
            self._ends.append(end)
        self._is_open = True
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        self._stack.close()

    def _carry(self) -> None:
        # A real cable does not wait for a core.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        under_way = deque[tuple[float, int, bytes]]()
        while self._is_open:
            patience = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.5
            for end in select.select(self._ends, [], [], patience)[0]:
                packet = os.read(end, 2**16)
                self.carried_bytes += len(packet)
                under_way.append((time.monotonic() + self._delay, sum(self._ends) - end, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])
