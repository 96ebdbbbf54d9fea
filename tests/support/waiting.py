"""Waits for a condition, under a deadline."""

import time

DEADLINE_SECONDS = 30


def wait_for(condition, seconds=DEADLINE_SECONDS):
    """Returns the condition's first true value, or fails at the deadline."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.005)
    return value
