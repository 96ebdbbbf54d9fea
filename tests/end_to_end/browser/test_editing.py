"""Regenerate, edit and delete on the chat page, and what the browser stores: nothing is lost."""

import json

import pytest
from playwright.sync_api import expect

from tests.end_to_end.browser.actions import (
    ON_BOTH_SCREENS,
    TEN,
    ask,
    button,
    click_in_chats,
    configure,
    converse,
    expect_messages,
    figures,
    fill_storage,
    open_tab,
    reply,
    send,
)
from tests.support.requests import CHAT
from tests.support.waiting import wait_for


def edit(page, index, text):
    button(page, "Edit").nth(index).click()
    page.get_by_label("Edited text").fill(text)


def prompt_of(body):
    return [message["content"] for message in body["messages"]]


def storage(page):
    return page.evaluate("({ ...localStorage })")


def store(page, records):
    page.evaluate("records => { Object.assign(localStorage, records) }", records)


@ON_BOTH_SCREENS
@pytest.mark.parametrize("ending", ["Stopped", "Interrupted"])
def test_a_regenerated_fragment_leaves_the_earlier_reply(page, worker, ending):
    converse(page, worker, "A")
    worker.say(TEN)
    worker.hold()
    button(page, "Regenerate").click()
    worker.allow()
    expect(reply(page)).to_have_text("One")
    button(page, "Stop").click() if ending == "Stopped" else worker.stop()
    expect(figures(page)).to_contain_text(ending)
    page.reload()
    expect(page.get_by_role("group", name="Showing reply 2 of 2")).to_be_visible()
    button(page, "Previous reply").press("Enter")
    expect_messages(page, "A", "Re A")
    expect(button(page, "Previous reply")).to_be_focused()
    expect(page.get_by_role("status")).to_have_text("1 of 2: Re A")
    page.reload()
    assert prompt_of(send(page, "B")) == ["A", "Re A", "B"]


@ON_BOTH_SCREENS
def test_an_edit_is_sent_again_and_the_earlier_version_keeps_what_followed(page, worker):
    converse(page, worker, "A", "B", "C")
    edit(page, 1, "Better")
    page.reload()
    worker.say("Re Better")
    with page.expect_request(f"**{CHAT}") as sent:
        button(page, "Send again").click()
    assert prompt_of(sent.value.post_data_json) == ["A", "Re A", "Better"]
    expect_messages(page, "A", "Re A", "Better", "Re Better")
    button(page, "Previous version").click()
    expect_messages(page, "A", "Re A", "B", "Re B", "C", "Re C")
    page.reload()
    button(page, "Next version").click()
    expect_messages(page, "A", "Re A", "Better", "Re Better")


def test_an_edit_works_by_keyboard_and_a_refused_one_stays_in_its_box(page, worker):
    converse(page, worker, "A")
    button(page, "Edit").press("Enter")
    box = page.get_by_label("Edited text")
    expect(box).to_be_focused()
    box.fill(" cat" * 3000)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("context")
    page.once("dialog", lambda dialog: dialog.dismiss())
    box.press("Escape")
    expect(box).to_have_value(" cat" * 3000)
    page.once("dialog", lambda dialog: dialog.accept())
    box.press("Escape")
    expect(button(page, "Edit")).to_be_focused()
    expect_messages(page, "A", "Re A")
    expect(page.locator(".versions, #notice:visible")).to_have_count(0)


@ON_BOTH_SCREENS
def test_deleting_a_turn_asks_first_and_keeps_the_rest(page, worker):
    converse(page, worker, "Secret", "B")
    page.once("dialog", lambda dialog: dialog.dismiss())
    button(page, "Delete").first.click()
    expect_messages(page, "Secret", "Re Secret", "B", "Re B")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.click()
    page.reload()
    expect_messages(page, "B", "Re B")
    assert "Secret" not in str(storage(page))
    assert prompt_of(send(page, "C")) == ["B", "Re B", "C"]


def test_deleting_a_turn_keeps_what_followed_each_of_its_replies(page, worker):
    converse(page, worker, "A")
    button(page, "Regenerate").click()
    expect(button(page, "Previous reply")).to_be_visible()
    converse(page, worker, "After second")
    button(page, "Previous reply").click()
    converse(page, worker, "After first")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.click()
    expect_messages(page, "After first", "Re After first")
    button(page, "Previous version").click()
    expect_messages(page, "After second", "Re After second")


@ON_BOTH_SCREENS
def test_each_chat_has_its_own_draft(page, worker):
    box = page.get_by_label("Message")
    converse(page, worker, "A")
    box.fill("For A\n  later")
    click_in_chats(page, "New chat")
    expect(box).to_have_value("")
    box.fill("For a new chat")
    page.reload()
    expect(box).to_have_value("For a new chat")
    click_in_chats(page, "A")
    expect(box).to_have_value("For A\n  later")
    click_in_chats(page, "For a new chat")
    other = open_tab(page)
    other.get_by_label("Message").fill("Typed in another tab")
    expect(box).to_have_value("Typed in another tab")
    ask(page, "Sent")
    expect(other.get_by_label("Message")).to_have_value("")


def test_a_tab_restores_what_another_tabs_simultaneous_write_has_dropped(page, worker):
    converse(page, worker, "A")
    ((key, before),) = storage(page).items()
    converse(page, worker, "Ours")
    record = json.loads(before)
    theirs = {"id": "x", "parent": record["messages"][1]["id"], "chosen": 99, "role": "user"}
    record["messages"].append(theirs | {"content": "Theirs"})
    other = page.context.new_page()
    other.goto(page.url.partition("#")[0] + "livez")  # of the same origin, but runs no script
    store(other, {key: json.dumps(record)})
    wait_for(lambda: "Re Ours" in storage(other)[key])
    page.reload()
    expect_messages(page, "A", "Re A", "Theirs")
    button(page, "Previous version").click()
    expect_messages(page, "A", "Re A", "Ours", "Re Ours")


@ON_BOTH_SCREENS
def test_full_storage_says_so_asks_before_closing_and_saves_once_there_is_room(page, worker):
    worker.say("Fine.")
    ask(page, "old " * 500)
    click_in_chats(page, "New chat")
    fill_storage(page)
    page.get_by_label("Message").fill("A")
    expect(page.get_by_role("alert")).to_contain_text("This chat is not being saved")
    converse(page, worker, "A")
    configure(page, seed=1)
    expect(page.get_by_role("alert")).to_contain_text("The settings are not being saved")
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    page.once("dialog", lambda dialog: dialog.accept())
    click_in_chats(page, f"Delete “{'old ' * 20}”")
    expect(page.locator("#notice")).to_be_hidden()
    page.reload()
    expect_messages(page, "A", "Re A")
    assert send(page)["seed"] == 1


def test_records_of_a_later_version_are_never_replaced_or_removed(page, worker):
    converse(page, worker, "A")
    (key,) = storage(page)
    names = (key, key.replace("chat", "draft"), "paceline.settings")
    later = dict.fromkeys(names, json.dumps({"version": 99, "messages": "of a new kind"}))
    store(page, later)
    converse(page, worker, "B")
    configure(page, seed=1)
    expect(page.get_by_role("alert")).to_contain_text("a newer version of this page")
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete “A”").click()
    page.reload()
    expect(page.locator("#newer-chats")).to_be_visible()
    assert storage(page) == later


@pytest.mark.parametrize("has_text", [True, False])
def test_a_reply_that_the_page_of_version_1_was_reading_goes_on(page, worker, has_text):
    def send_as_version_1(route):
        body = route.request.post_data_json
        del body["return_progress"]  # without it, the first token is event 1
        route.continue_(post_data=body)

    page.route(f"**{CHAT}", send_as_version_1)
    worker.say(TEN)
    request_id = ask(page)["request_id"]
    answer = {"role": "assistant", "content": "One", "origins": [["target", 3]], "figures": {}}
    messages = [
        {"role": "user", "content": "Hi"},
        answer if has_text else answer | {"finish": "stop"},
    ]
    store(page, {"paceline.chat.a": json.dumps({"version": 1, "id": "a", "messages": messages})})
    bookmark = {"id": request_id, "eventId": "1" if has_text else "", "count": 2, "length": 3}
    record = json.dumps({"version": 1, "bookmarks": [["a", bookmark | {"isSaved": has_text}]]})
    page.evaluate("record => { sessionStorage['paceline.bookmarks'] = record }", record)
    page.goto(page.url.partition("#")[0] + "?upgraded#a")
    expect_messages(page, "Hi", TEN)
    expect(button(page, "Regenerate")).to_be_visible()
    expect(button(page, "Previous reply")).to_have_count(0 if has_text else 1)


def test_text_typed_before_the_scripts_have_loaded_is_kept(context, gateway):
    page, held = context.new_page(), []
    page.route("**/page/main.js", lambda route: held.append(route), times=1)
    with page.expect_request("**/page/main.js"):
        page.goto(gateway.url, wait_until="commit")
    page.fill("#message", "typed while loading")
    held[0].continue_()
    page.wait_for_load_state()
    expect(page.locator("#message")).to_have_value("typed while loading")
    page.reload()
    expect(page.locator("#message")).to_have_value("typed while loading")


def test_stop_in_a_tab_that_lags_keeps_the_text_that_another_has(page, worker):
    converse(page, worker, "question")
    other = open_tab(page)
    other.route("**/events*", lambda route: None)
    worker.say(TEN)
    worker.hold()
    button(page, "Regenerate").click()
    worker.allow(1)
    shown = page.locator("article.assistant .content")
    expect(shown).to_contain_text(TEN.split()[0])
    for tab in (page, other):  # the tab that lags saves last
        tab.evaluate("dispatchEvent(new Event('pagehide'))")  # saves at once
        wait_for(lambda: any('"content":"One' in record for record in storage(other).values()))
    button(other, "Stop").click()
    worker.release()
    for tab in (other, page):
        expect(tab.locator(".versions")).to_have_count(1)
        expect(tab.locator("article.assistant .content")).to_contain_text(TEN.split()[0])
