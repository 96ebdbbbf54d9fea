"""A real Chromium."""

import os
import tempfile
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import find_program
from tests.support.waiting import DEADLINE_SECONDS

expect.set_options(timeout=1000 * DEADLINE_SECONDS)

# The headless shell has no browser window to build for each test, and so is the fastest.
_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


@contextmanager
def running_chromium():
    """While this is open, Playwright's event loop keeps `asyncio.run` off this thread."""
    program = find_program(*_PROGRAMS)
    with (
        tempfile.TemporaryDirectory() as home,  # Chromium writes there, whatever its profile
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=program, env=os.environ | {"HOME": home}
        ) as browser,
    ):
        yield browser
