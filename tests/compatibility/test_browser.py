"""Today's chat page opens the chats and settings that a release's page stored."""

import json
from contextlib import closing

from playwright.sync_api import expect

from tests.compatibility.release import MODEL_NAME, UNNAMED_KEY
from tests.support.processes import Server
from tests.support.requests import CHAT


def test_a_stored_chat_is_shown_whole_and_goes_on_with_the_stored_settings(
    release, browser, redis_server, cleanup
):
    gateway = cleanup.enter_context(closing(Server("gateway", "--redis-url", redis_server.url)))
    page = cleanup.enter_context(browser.new_page())
    recorded = release.read("browser")
    (messages,) = (
        json.loads(text)["messages"] for key, text in recorded["storage"].items() if ".chat." in key
    )
    page.goto(gateway.url)
    page.evaluate("stored => { Object.assign(localStorage, stored) }", recorded["storage"])
    page.reload()
    page.locator("#chat-list .title").click()

    texts = [message["content"] for message in messages]
    expect(page.locator("article.user, article.assistant .content")).to_have_text(texts)
    expect(page.locator(".figures")).to_have_text(recorded["figures"])
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="Origins", exact=True).click()
    origins = [origin for message in messages for origin, _ in message.get("origins", [])]
    expect(page.locator("article .token")).to_have_class([f"token {each}" for each in origins])

    page.get_by_label("Message").fill("Go on")
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
    body = sent.value.post_data_json
    assert [each["content"] for each in body["messages"]] == ["Be brief.", *texts, "Go on"]
    settings = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 24, "top_k": 7, "top_p": 0.9}
    assert body.items() >= (settings | {"min_p": 0.01, "repeat_penalty": 1.1, "seed": 3}).items()
    assert sent.value.headers["authorization"] == f"Bearer {UNNAMED_KEY}"

    # The chat has now been saved in today's format.
    page.reload()
    page.get_by_role("button", name="Origins", exact=True).click()
    for index, text in enumerate([*texts, "Go on"]):
        expect(page.locator("article.user, article.assistant .content").nth(index)).to_have_text(
            text
        )
    for index, text in enumerate(recorded["figures"]):
        expect(page.locator(".figures").nth(index)).to_have_text(text)
    (key,) = (key for key in recorded["storage"] if ".chat." in key)
    saved = json.loads(page.evaluate("key => localStorage[key]", key))
    assert saved["version"] == 2
    for old, new in zip(messages, saved["messages"], strict=False):
        assert new.items() >= old.items()
