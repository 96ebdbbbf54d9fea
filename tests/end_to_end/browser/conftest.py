"""A real Chromium, and the chat page in it."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import find_program
from tests.support.waiting import DEADLINE_SECONDS

expect.set_options(timeout=1000 * DEADLINE_SECONDS)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        program = find_program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def context(browser):
    """Fails a test in which a script throws, or the page breaks its own security policy."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        faults = []
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield context
    assert faults == []


@pytest.fixture
def page(context, gateway):
    page = context.new_page()
    page.goto(gateway.url)
    return page
