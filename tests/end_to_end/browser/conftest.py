"""The chat page in a browser context of its own."""

import pytest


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
