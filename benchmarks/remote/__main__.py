"""Starts the servers and their drafters, and compares them with `paceline bench`."""

import argparse
import signal
import subprocess
import sys
import time

from benchmarks import remote
from benchmarks.remote.rig import Rig
from paceline.bench.processes import PACELINE
from paceline.settings.worker import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline.status import Snapshot

_IDLE_SECONDS = 8


def main() -> None:
    parser = argparse.ArgumentParser(
        description=remote.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 2, 20, 100], metavar="MS")
    parser.add_argument("-m", default=DEFAULT_TARGET)
    parser.add_argument("-md", default=DEFAULT_DRAFT)
    parser.add_argument("--no-local", action="store_true", help="leave that server out")
    split = [*sys.argv, "--"].index("--")
    arguments = parser.parse_args(sys.argv[1:split])
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with Rig(arguments.m, arguments.md) as rig:
        urls = {"none": rig.serve()}
        if not arguments.no_local:
            urls["local"] = rig.serve("-md", arguments.md)
        cables = {}
        for delay in arguments.delays:
            name = f"{delay:g}ms"
            urls[name], cables[name] = rig.serve_with_drafter(delay / 1000)

        def carried() -> dict[str, int]:
            return {name: cable.carried_bytes for name, cable in cables.items()}

        at_rest = carried()
        time.sleep(_IDLE_SECONDS)
        before, start = carried(), time.monotonic()
        servers = [f"{name}={url}" for name, url in urls.items()]
        client = rig.here._replace(core=rig.there.core)
        subprocess.run(
            client.command(*PACELINE, "bench", *servers, *sys.argv[split + 1 :]), check=True
        )
        after, elapsed = carried(), time.monotonic() - start

        time.sleep(2)  # for the workers' last metrics
        for name in cables:
            fleet = client.fleet_at(urls[name])
            assert fleet is not None
            # A drafter also beats during prompts, and while the other servers have their turns.
            idle_rate = (before[name] - at_rest[name]) / _IDLE_SECONDS
            decoding = min(
                map(fleet.total, ("step_seconds_sum", "request_decode_time_seconds_sum"))
            )
            idle_bytes = idle_rate * (elapsed - decoding)
            print(f"{name}: {_describe(fleet, after[name] - before[name] - idle_bytes)}")


def _describe(fleet: Snapshot, carried_bytes: float) -> str:
    tokens = fleet.total("generation_tokens_total")
    steps = tokens - fleet.total("spec_decode_num_accepted_tokens_total")  # of each request
    waiting = fleet.total("remote_draft_wait_seconds_total") / fleet.total("decode_seconds_total")
    busy = fleet.total("drafter_busy_seconds_total") / fleet.total("step_seconds_sum")
    trips = fleet.total("remote_draft_round_trip_seconds_count")
    trip = fleet.total("remote_draft_round_trip_seconds_sum") / max(trips, 1)
    return (
        f"{carried_bytes / steps:.0f} bytes of IP packets and {tokens / steps:.2f} tokens for each "
        f"request and step; round trip {1000 * trip:.1f} ms; the worker waits {waiting:.1%} of "
        f"the time, and the drafter computes {busy:.0%}"
    )


if __name__ == "__main__":
    main()
