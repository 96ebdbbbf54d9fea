"""The chat page when connections are slow, lost, scarce, or shared among tabs."""

import pytest
from playwright.sync_api import expect

from tests.end_to_end.browser.actions import (
    ON_BOTH_SCREENS,
    TEN,
    begin_reply,
    button,
    click_in_chats,
    expect_messages,
    figures,
    open_tab,
    send,
    shorten_grace,
)
from tests.support.requests import CHAT, Stream
from tests.support.waiting import wait_for


@ON_BOTH_SCREENS
@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_reload_before_the_headers_gets_the_reply_once(page, gateway, worker, has_arrived):
    worker.say(TEN)
    worker.hold()
    held, sent_again = [], []
    page.route(f"**{CHAT}", lambda route: held.append(route), times=1)
    page.get_by_label("Message").fill("Hi")
    button(page, "Send").click()
    wait_for(lambda: page.title() and held)  # handlers run only during a call to Playwright
    body = held[0].request.post_data_json
    if has_arrived:
        Stream(gateway, body).response.close()
    page.on("request", lambda each: each.url.endswith(CHAT) and sent_again.append(each))
    page.reload()
    worker.release()
    expect_messages(page, "Hi", TEN)
    ids = [each.post_data_json["request_id"] for each in sent_again]
    assert ids == ([] if has_arrived else [body["request_id"]])
    expect(page.locator("main .error:visible")).to_have_count(0)


@ON_BOTH_SCREENS
def test_a_lost_gateway_shows_reconnecting_until_it_is_back(context, start_gateway, worker):
    server, page = start_gateway(), context.new_page()
    page.goto(server.url)
    begin_reply(page, worker)
    server.process.kill()
    expect(page.locator("article.assistant")).to_contain_text("Reconnecting")
    expect(figures(page)).not_to_contain_text("tokens/s")
    worker.release()
    start_gateway("--port", server.url.rpartition(":")[2])
    expect_messages(page, "Hi", TEN)
    expect(page.locator(".waiting, .error:visible")).to_have_count(0)


def test_a_connection_that_dies_without_closing_is_noticed(page, worker):
    begin_reply(page, worker)
    expect(figures(page)).to_contain_text("5 tokens")
    page.route("**/v1/requests/**", lambda route: route.abort())
    expect(page.locator("article.assistant")).to_contain_text("Reconnecting")
    expect(figures(page)).not_to_contain_text("tokens/s")
    page.unroute_all()
    worker.release()
    expect_messages(page, "Hi", TEN)


def test_a_message_sent_while_offline_goes_out_once_the_network_is_back(page, context, worker):
    worker.say(TEN)
    context.set_offline(True)
    send(page)
    expect(page.locator("article.assistant")).to_contain_text("Reconnecting")
    context.set_offline(False)
    expect_messages(page, "Hi", TEN)


@ON_BOTH_SCREENS
def test_errors_about_an_outage_clear_when_it_ends(page, gateway, start_worker):
    errors = page.locator("main .error:visible")
    gateway.wait_for_workers(0)
    send(page)
    expect(errors).to_contain_text("No worker is serving")
    worker = start_worker()
    expect(page.locator("article.assistant")).to_contain_text("is back now")
    expect(errors).to_have_count(0)
    worker.say("Fine.")
    button(page, "Try again").click()
    expect_messages(page, "Hi", "Fine.")
    expect(button(page, "Regenerate")).to_be_visible()
    expect(page.locator(".versions")).to_have_count(0)

    worker.stop()
    gateway.wait_for_workers(0)
    button(page, "Regenerate").click()
    expect(errors).to_contain_text("No worker is serving")
    start_worker()
    expect(errors).to_have_count(0)


@ON_BOTH_SCREENS
def test_a_second_tab_follows_a_reply_and_can_stop_it(page, worker):
    request_id = begin_reply(page, worker)
    other = open_tab(page)
    worker.allow()
    for tab in (page, other):
        expect_messages(tab, "Hi", "One two three four five six seven eight nine")
    expect(figures(other)).not_to_contain_text("Unfinished")
    worker.wait_until_held()
    button(other, "Stop").click()
    worker.wait_for_cancel(request_id)
    expect(figures(page)).to_contain_text("Stopped · 9 tokens")


@ON_BOTH_SCREENS
def test_a_reopened_tab_follows_a_reply(page, context, worker):
    begin_reply(page, worker)
    url = page.url
    page.close()
    reopened = context.new_page()
    reopened.goto(url)
    expect(button(reopened, "Stop")).to_be_visible()
    worker.release()
    expect_messages(reopened, "Hi", TEN)


def test_a_tab_on_another_chat_takes_over_the_reply_of_one_that_closes(page, gateway, worker):
    other = open_tab(page)
    begin_reply(page, worker)
    page.close(run_before_unload=True)
    worker.release()
    wait_for(lambda: TEN in other.evaluate("JSON.stringify(localStorage)"))
    expect(other.locator("article")).to_have_count(0)


@ON_BOTH_SCREENS
def test_stop_finds_a_free_connection_beside_seven_replies_in_two_tabs(page, start_worker):
    worker = start_worker(slots=8)
    worker.say(TEN)
    worker.hold()
    other, dropped = open_tab(page), []
    for number, tab in enumerate([other] * 3 + [page] * 4):
        click_in_chats(tab, "New chat")
        request_id = send(tab, f"Chat {number}")["request_id"]
    page.on("requestfailed", lambda request: dropped.append(request.post_data or ""))
    with page.expect_response("**/stop") as stopped:
        button(page, "Stop").click()
    assert stopped.value.json()["cancelled"]
    assert not any(request_id in body for body in dropped)  # Stop did not wait for that connection
    worker.release()
    for number in range(6):
        click_in_chats(page, f"Chat {number}")
        expect_messages(page, f"Chat {number}", TEN)


def test_a_tab_reopened_after_the_grace_keeps_the_text_and_says_why(page, context, gateway, worker):
    shorten_grace(page)
    request_id, url = begin_reply(page, worker), page.url
    page.close()
    wait_for(lambda: gateway.state_of(request_id) == "finished")
    reopened = context.new_page()
    reopened.goto(url)
    expect(figures(reopened)).to_contain_text("Interrupted")
    expect_messages(reopened, "Hi", "One two three four five")
    expect(reopened.locator("article .error")).to_contain_text("nobody was reading it")
