"""The chat page says what is wrong in plain words, and keeps its controls within reach."""

import pytest
from playwright.sync_api import expect

from tests.end_to_end.browser.actions import (
    ON_BOTH_SCREENS,
    ask,
    begin_reply,
    button,
    configure,
    converse,
    expect_messages,
    is_phone,
    reply,
    send,
)

pytestmark = ON_BOTH_SCREENS


def test_a_key_is_checked_at_once_with_the_error_beside_it(context, start_gateway, worker):
    page = context.new_page()
    page.goto(start_gateway("--api-key", "sesame").url)
    field = page.get_by_label("needs an API key")
    expect(field).to_be_focused()
    for key, problem in (("wrong", "That key is not valid."), ("sésame", "only ASCII")):
        field.fill(key)
        field.press("Enter")
        expect(page.locator("#key-form").get_by_role("alert")).to_contain_text(problem)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    field.fill(" sesame ")
    button(page, "Use key").click()
    expect(field).to_be_hidden()
    expect(page.locator(".error:visible")).to_have_count(0)
    page.reload()
    converse(page, worker, "A")

    configure(page, apiKey="wrong")
    expect(page.get_by_role("alert")).to_have_text("The saved key is not valid.")
    configure(page, apiKey="sesame")
    expect(field).to_be_hidden()


def test_the_legend_explains_each_colour(page, worker):
    converse(page, worker, "A")
    button(page, "Origins").click()
    for origin, words in {
        "target": "written one by one",
        "draft_model": "guessed by a small model",
        "head": "the main model's own drafter",
        "remote_drafter": "guessed on another machine",
        "lookup": "copied from earlier text",
    }.items():
        expect(page.locator(f"#legend .{origin} + dd")).to_contain_text(words)
        expect(page.locator(f"#legend .{origin} + dd")).to_be_in_viewport(ratio=1)
    expect(reply(page).locator(".target").first).to_have_attribute("title", "main model")


@pytest.mark.parametrize("panel", ["Fleet", "Chats"])
def test_no_panel_covers_stop_and_a_phones_buttons_fit_a_finger(page, worker, panel):
    converse(page, worker, "A")
    request_id = begin_reply(page, worker)
    if is_phone(page):
        button(page, panel).tap()
    expect(page.locator(f"#{panel.lower()}")).to_be_visible()
    worker.wait_until_held()
    button(page, "Stop").click()  # which fails if anything covers it
    worker.wait_for_cancel(request_id)
    expect(button(page, "Regenerate")).to_be_visible()
    if is_phone(page):
        boxes = [each.bounding_box() for each in page.get_by_role("button").all()]
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44


def test_a_bad_setting_is_named_however_the_dialog_is_closed(page, worker):
    configure(page, top_p=0.5)
    configure(page, top_p=15)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Top-p: Value must be")
    page.keyboard.press("Escape")
    expect(page.locator("#notice")).to_contain_text("Top-p was not changed. Value must be")
    assert send(page)["top_p"] == 0.5
    expect(page.locator("#notice")).to_be_hidden()


def test_a_reply_with_no_text_says_so(page, worker):
    worker.say("")
    ask(page)
    expect(page.locator("article.assistant")).to_contain_text("without writing anything")
    worker.say("Fine.")
    button(page, "Regenerate").click()
    expect_messages(page, "Hi", "Fine.")
    expect(button(page, "Regenerate")).to_be_visible()
    worker.say("")
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("without writing anything")
    expect_messages(page, "Hi", "Fine.")
