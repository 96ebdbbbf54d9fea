"""Real RPC servers on loopback. Their devices take llama.cpp's GPU path on any machine."""

import re
from contextlib import ExitStack, closing, contextmanager

from tests.support.processes import Process
from worker.backend.llama import rpc


class RpcServer(Process):
    """`paceline rpc-server`, which serves the CPU as one device, to one client at a time."""

    def __init__(self, *arguments, port=0, logs_buffers=False):
        flags = ("--port", port, "--device", "none", "--threads", "1", "--verbose", *arguments)
        super().__init__(
            "rpc-server", *flags, variables={"GGML_RPC_DEBUG": "2" if logs_buffers else "0"}
        )

    @property
    def endpoint(self):
        return self.wait_for_line(r", listening on (\S+)\n")[1]

    def allocated_bytes(self):
        """What the server holds for its client now, by its own log. Needs `logs_buffers`."""
        session = self.output.rpartition("Accepted client connection")[2]
        held = {}
        for line in session.partition("Client connection closed")[0].splitlines():
            if made := re.search(r"remote_ptr: (\w+), remote_size: ([\d.]+) (\w+)", line):
                held[made[1]] = float(made[2]) * 1024 ** "BKMG".index(made[3][0])
            elif freed := re.search(r"free_buffer.*remote_ptr: (\w+)", line):
                del held[freed[1]]
        return sum(held.values())


@contextmanager
def rpc_servers(count, **options):
    """Starts servers side by side. `--rpc` takes `endpoints(servers)`."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(RpcServer(**options))) for _ in range(count)]


def endpoints(servers):
    return ",".join(server.endpoint for server in servers)


@contextmanager
def connected(servers):
    """Gives this process the servers' devices, as RPC0, RPC1 and so on. Close every model inside
    the block: one that outlives its server ends the process."""
    try:
        rpc.connect([server.endpoint for server in servers])
        yield
    finally:
        rpc.connect(None)
