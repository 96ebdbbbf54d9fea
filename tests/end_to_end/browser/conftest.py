"""The chat page in a browser context of its own."""

import pytest

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture
def screen():
    """A module runs its tests on other screens by parametrizing this name."""
    return "desktop"


@pytest.fixture
def context(browser, screen):
    """Fails a test in which a script throws, or the page breaks its own security policy."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, **SCREENS[screen]) as context:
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
