"""What a person does on the chat page, and where they look."""

import pytest
from playwright.sync_api import expect

from tests.support.requests import CHAT

TEN = "One two three four five six seven eight nine ten."
ON_BOTH_SCREENS = pytest.mark.parametrize("screen", ["desktop", "phone"])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def reply(page):
    return page.locator("article.assistant .content").last


def figures(page):
    return page.locator(".figures").last


def expect_messages(page, *texts):
    expect(page.locator("article.user, article.assistant .content")).to_have_text(list(texts))


def is_phone(page):
    return page.viewport_size["width"] < 600


def send(page, text="Hi"):
    """Sends a message, and returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(f"**{CHAT}") as sent:
        button(page, "Send").click() if is_phone(page) else page.keyboard.press("Enter")
    # A route's handler runs only during a call to Playwright, and holds the request until then.
    sent.value.response()
    return sent.value.post_data_json


def ask(page, text="Hi"):
    body = send(page, text)
    expect(button(page, "Regenerate")).to_be_visible()
    return body


def shorten_grace(page):
    def send_on(route):
        route.continue_(post_data=route.request.post_data_json | {"grace_seconds": 0.1})

    page.route(f"**{CHAT}", send_on)


def configure(page, **fields):
    button(page, "Settings").click()
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    button(page, "Done").click()


def converse(page, worker, *turns):
    """Asks each question, and has the model reply with "Re" and the question."""
    for text in turns:
        worker.say(f"Re {text}")
        body = ask(page, text)
        expect(reply(page)).to_have_text(f"Re {text}")
    return body


def click_in_chats(page, name):
    if is_phone(page):
        button(page, "Chats").click()
    button(page, name).click()


def open_tab(page):
    """Opens the same chat in another tab."""
    other = page.context.new_page()
    other.goto(page.url)
    return other


def begin_reply(page, worker):
    """Has the model write the first five words of `TEN`, and holds it. Returns the request's id."""
    worker.say(TEN)
    worker.hold()
    request_id = send(page)["request_id"]
    worker.allow(2)
    expect(reply(page)).to_have_text("One two three four five")
    return request_id


def fill_storage(page):
    page.evaluate("""() => {
        for (let size = 1 << 23; size; size >>= 1) {
            try { localStorage.setItem(size, "x".repeat(size)) } catch {}
        }
    }""")
