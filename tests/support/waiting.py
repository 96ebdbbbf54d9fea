"""Waits for a condition, under a deadline."""

import time

DEADLINE_SECONDS = 30


def wait_for(condition, seconds=DEADLINE_SECONDS):
    """Returns the condition's first true value, or fails at the deadline."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still false after {seconds} s: {condition}"
        # A long wait polls less often, which leaves the cores to the process that it waits for.
        time.sleep(min(0.005 + waited / 10, 0.05))
    return value
