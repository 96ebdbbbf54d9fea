"""The chat page as a person uses it. The model is scripted where a test needs exact text."""

import json
import re
import signal
from functools import partial

import pytest
from playwright.sync_api import Error, expect

from tests.end_to_end.browser.actions import (
    TEN,
    ask,
    button,
    configure,
    figures,
    fill_storage,
    reply,
    send,
    shorten_grace,
)
from tests.support.processes import Server
from tests.support.requests import CHAT, Stream, chat
from tests.support.waiting import wait_for


def test_a_real_model_streams_and_stop_and_a_closed_tab_free_its_slot(
    context, small_model, cleanup
):
    server = Server("up", "-m", small_model, "--temp", "0")
    cleanup.callback(server.close)
    page = context.new_page()
    shorten_grace(page)
    page.goto(server.url)
    ask(page, "What is the capital of France?")
    expect(reply(page)).to_contain_text("Paris")

    for leave in (button(page, "Stop").click, page.close):
        request_id = send(page, "Write a very long story, in ten chapters.")["request_id"]
        status = partial(server.get, f"/v1/requests/{request_id}")
        wait_for(lambda status=status: status().get("completion_tokens"))
        assert len(server.busy_slots()) == 1
        leave()
        assert wait_for(lambda status=status: status()["outcome"]) == "abort"
        wait_for(lambda: not server.busy_slots())


def test_a_reply_streams_and_shows_its_figures_and_origins(page, worker):
    worker.say(TEN)
    worker.hold()
    send(page)
    expect(page.get_by_text("Reading the prompt")).to_be_visible()
    worker.allow(2)
    expect(reply(page)).to_have_text("One two three four five")
    expect(page.locator("#fleet")).to_contain_text(re.compile("1 of 4 slots busy.*Writing35 cells"))
    worker.release()
    pattern = r"^12 tokens · [\d.]+ tokens/s · first token in [\d.]+ s · 100% of drafts accepted$"
    expect(figures(page)).to_have_text(re.compile(pattern))

    button(page, "Origins").click()
    expect(reply(page).locator(".target")).to_have_text(["One", " five", " nine", ""])
    expect(reply(page).locator(".draft_model")).to_have_count(8)
    expect(reply(page)).to_have_text(TEN)


@pytest.mark.parametrize("how", ["button", "escape", "no stop route"])
def test_stop_ends_the_text_at_once_and_frees_the_slot(page, gateway, worker, how):
    if how == "no stop route":
        page.route("**/stop", lambda route: route.abort())
        shorten_grace(page)
    worker.say(TEN)
    worker.hold()
    request_id = send(page)["request_id"]
    worker.allow()
    expect(reply(page)).to_have_text("One")
    page.keyboard.press("Escape") if how == "escape" else button(page, "Stop").click()
    expect(figures(page)).to_contain_text("Stopped")  # while the worker is still in its step
    expect(page.get_by_label("Message")).to_be_focused()
    worker.wait_for_cancel(request_id)
    worker.release()
    expect(page.locator(".slot.idle")).to_have_count(4)
    wait_for(lambda: gateway.get(f"/v1/requests/{request_id}")["outcome"] == "abort")
    expect(reply(page)).to_have_text("One")
    expect(figures(page)).to_contain_text("Stopped · 1 token ·")


@pytest.mark.parametrize("passes", [0, 2])
def test_a_reply_goes_on_after_a_reload_and_can_then_be_stopped(page, gateway, worker, passes):
    worker.say(TEN)
    worker.hold()
    request_id = send(page)["request_id"]
    worker.allow(passes)
    worker.wait_until_held()
    expect(page.locator("article.assistant")).to_contain_text("five" if passes else "Reading")
    page.reload()
    worker.allow(3 - passes)
    expect(reply(page)).to_have_text("One two three four five six seven eight nine")
    worker.wait_until_held()
    button(page, "Stop").click()
    worker.wait_for_cancel(request_id)
    expect(page.locator("article")).to_have_count(2)


def test_a_regenerated_reply_with_no_text_yet_goes_on_after_a_reload(page, worker):
    worker.say("First.")
    ask(page)
    worker.say("Second.")
    worker.hold()
    button(page, "Regenerate").click()
    worker.wait_until_held()
    page.reload()
    worker.release()
    expect(page.locator("article .content")).to_have_text(["Second."])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_reply_survives_a_restart_of_the_gateway(context, start_gateway, worker, number):
    server, page = start_gateway(), context.new_page()
    page.goto(server.url)
    worker.say(TEN)
    worker.hold()
    send(page)
    worker.allow(2)
    expect(reply(page)).to_have_text("One two three four five")
    server.process.send_signal(number)
    server.process.wait()
    worker.allow()
    start_gateway("--port", server.url.rpartition(":")[2])
    expect(reply(page)).to_contain_text("nine")
    worker.release()
    expect(figures(page)).to_contain_text("drafts accepted")
    expect(reply(page)).to_have_text(TEN)


def test_an_event_source_follows_a_reply_and_then_stops_asking(page, gateway, worker):
    worker.say(TEN)
    worker.hold()
    stream = Stream(gateway, chat())
    page.evaluate(
        """(id) => {
            window.pieces = [];
            window.source = new EventSource(`/v1/requests/${id}/events`);
            source.onmessage = ({ data }) => pieces.push(data);
        }""",
        stream.id,
    )
    worker.allow(2)
    wait_for(lambda: page.evaluate("pieces.length") == 2)
    worker.release()
    wait_for(lambda: page.evaluate("source.readyState === EventSource.CLOSED"))
    *chunks, last = page.evaluate("pieces")
    deltas = (json.loads(chunk)["choices"][0]["delta"] for chunk in chunks)
    assert ("".join(delta.get("content", "") for delta in deltas), last) == (TEN, "[DONE]")


def test_the_page_asks_for_a_key_and_then_works(context, start_gateway, worker):
    worker.say(TEN)
    page = context.new_page()
    page.goto(start_gateway("--api-key", "sesame").url)
    expect(page.get_by_label("needs an API key")).to_be_focused()
    send(page)
    page.get_by_label("needs an API key").fill("sesame")
    button(page, "Use key").click()
    expect(page.get_by_label("Message")).to_be_focused()
    ask(page)
    expect(reply(page)).to_have_text(TEN)


def test_a_double_click_on_send_does_not_stop_the_reply(page, worker):
    worker.say(TEN)
    worker.hold()
    page.get_by_label("Message").fill("Hi")
    button(page, "Send").dblclick()
    worker.release()
    expect(reply(page)).to_have_text(TEN)


def test_a_waiting_request_shows_its_place_and_can_leave_the_queue(page, gateway, start_worker):
    start_worker(slots=1).hold()
    _running, ahead = Stream(gateway, chat()), Stream(gateway, chat())
    request_id = send(page, "First")["request_id"]
    expect(page.get_by_text("Number 2 in the queue")).to_be_visible()
    ahead.response.close()
    expect(page.get_by_text("Number 1 in the queue")).to_be_visible()
    page.keyboard.press("Escape")
    wait_for(lambda: gateway.state_of(request_id) == "finished")
    assert send(page, "Second")["messages"] == [{"role": "user", "content": "First\n\nSecond"}]


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page, worker):
    worker.say("".join(f"line {number}\n\n" for number in range(100)))
    worker.hold()
    send(page)
    worker.allow(50)
    expect(reply(page)).to_contain_text("line 30")
    expect(figures(page)).to_be_in_viewport()
    page.locator("#scroller").press("Home")
    expect(page.locator("article.user")).to_be_in_viewport()
    worker.release()
    expect(reply(page)).to_contain_text("line 99")
    expect(page.locator("article.user")).to_be_in_viewport()


def test_no_text_runs_as_html(page, start_worker):
    markup = '<script>window.ran = 1</script> <img src=x onerror="window.ran = 1">'
    links = (
        "[bad](javascript:window.ran=1) ![picture](http://127.0.0.1/a.png) [good](https://a.test)"
    )
    start_worker(name=markup).say(f"{markup}\n\n{links}\n\n```<b>\n</code>{markup}\n```")
    ask(page, markup)
    for _ in range(2):
        for place in (reply(page), *map(page.locator, ("article.user", "#chats", "#fleet"))):
            expect(place).to_contain_text(markup)
        assert page.locator("body :is(script, img)").count() == 1  # the logo
        button(page, "Origins").click()
    expect(reply(page).locator("a")).to_have_text(["picture", "good"])
    assert page.evaluate("window.ran") is None


def test_the_policy_would_stop_markup_even_if_a_script_tried(browser, gateway):
    with browser.new_page() as page:
        policy = page.goto(gateway.url).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>x</b>'")


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_markdown_is_rendered_and_code_can_be_copied(page, worker, has_clipboard_api):
    code = "if a < b:\n    print('é')"
    text = f"# Head\n\n3. **bold** `x`\n4. two\n\n| a |\n|--:|\n| 1 |\n\n```python\n{code}\n```"
    worker.say(text)
    ask(page)
    for selector, content in {"h1": "Head", "ol[start='3'] strong": "bold", "td": "1"}.items():
        expect(reply(page).locator(selector)).to_have_text(content)
    if not has_clipboard_api:  # as over plain HTTP from another machine
        page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject() }")
    for place, expected in ((".code", code), ("footer", text)):
        page.locator(f"{place} button").first.click()
        wait_for(lambda text=expected: page.evaluate("navigator.clipboard.readText()") == text)


def test_turns_and_settings_reach_the_request_and_survive_a_reload(page, start_worker):
    start_worker().say("One.")
    start_worker(name="other").say("Two.")
    configure(page, system="Be brief.", temperature=0, seed=7, apiKey=" key-1 ")
    button(page, "Settings").click()
    page.locator("[name=model]").select_option("scripted")
    page.locator("[name=top_p]").press_sequentially("15")  # valid only until its last digit
    page.keyboard.press("Escape")
    ask(page, "Hello\n  there")
    page.reload()
    expect(reply(page)).to_have_text("One.")
    with page.expect_request(f"**{CHAT}") as sent:
        body = ask(page, "Again")
    assert sent.value.headers["authorization"] == "Bearer key-1"
    assert (body["model"], body["temperature"], body["seed"]) == ("scripted", 0, 7)
    assert "top_p" not in body
    turns = [message["content"] for message in body["messages"]]
    assert turns == ["Be brief.", "Hello\n  there", "One.", "Again"]


def test_regenerate_shows_a_new_reply_unless_it_fails(page, gateway, worker):
    worker.say("First.")
    ask(page)
    worker.say("Second.")
    button(page, "Regenerate").click()
    expect(page.locator("article .content")).to_have_text(["Second."])
    worker.stop()
    gateway.wait_for_workers(0)
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("No worker is serving")
    page.reload()
    expect(page.locator("article .content")).to_have_text(["Second."])


def test_a_refused_message_goes_back_into_the_input(page, worker):
    send(page, " cat" * 3000)
    expect(page.get_by_role("alert")).to_contain_text("3030 tokens, but the context holds 2048")
    expect(page.get_by_label("Message")).to_have_value(" cat" * 3000)
    expect(page.locator("article")).to_have_count(0)


def test_a_lost_worker_leaves_the_text_so_far_and_the_cause(page, worker):
    worker.say(TEN)
    worker.hold()
    send(page)
    worker.allow()
    expect(reply(page)).to_have_text("One")
    worker.stop()
    expect(page.locator("article .error")).to_contain_text("writing this reply has gone")
    expect(reply(page)).to_contain_text("One")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"status": 502, "body": "<h1>proxy</h1>"}, "The server answered 502"),
        ({"status": 200, "body": ":\n\n"}, "The connection was lost"),
        ({"status": 401}, "needs a valid API key"),
    ],
)
def test_what_a_proxy_answers_is_made_readable(page, worker, answer, message):
    page.route(f"**{CHAT}", lambda route: route.fulfill(**answer))
    send(page)
    expect(page.locator("main .error:visible")).to_contain_text(message)
    if answer["status"] == 401:
        expect(page.get_by_label("needs an API key")).to_be_focused()


def test_chats_are_shared_between_tabs_and_can_be_deleted(page, context, gateway, worker):
    other = context.new_page()
    other.goto(gateway.url)
    worker.say("Fine.")
    ask(other, "Pears")
    ask(page, "Apples")
    expect(other.locator("#chat-list .title")).to_have_text(["Apples", "Pears"])
    button(page, "Pears").click()
    expect(page.locator("article.user")).to_have_text("Pears")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete “Pears”").click()
    expect(other.locator("#chat-list .title")).to_have_text(["Apples"])


def test_a_chat_that_another_tab_deletes_stops_and_stays_deleted(page, context, worker):
    worker.hold()
    request_id = send(page, "Pears")["request_id"]
    worker.wait_until_held()
    other = context.new_page()
    other.goto(page.url)
    other.on("dialog", lambda dialog: dialog.accept())
    other.get_by_label("Delete “Pears”").click()
    expect(page.locator("article")).to_have_count(0)
    worker.wait_for_cancel(request_id)
    worker.release()
    page.reload()
    assert page.evaluate("Object.keys(localStorage)") == []


def test_stored_chats_of_version_1_open_and_others_are_left_alone(page):
    answer = {"role": "assistant", "content": "Yes", "origins": [["lookup", 3]], "figures": {}}
    messages = [{"role": "user", "content": "Old?"}, answer]
    stored = {
        "paceline.chat.a": json.dumps(
            {"version": 1, "id": "a", "updated": 1, "messages": messages}
        ),
        "paceline.chat.b": json.dumps({"version": 4, "id": "b"}),
        "paceline.chat.c": "{",
    }
    page.evaluate("stored => { Object.assign(localStorage, stored) }", stored)
    page.reload()
    expect(page.locator("#chat-list .title")).to_have_text(["Old?"])
    button(page, "Old?").click()
    expect(reply(page)).to_have_text("Yes")
    expect(figures(page)).to_have_text("Unfinished")
    assert page.evaluate("({ ...localStorage })") == stored


def test_full_storage_is_reported_and_the_chat_goes_on(page, worker):
    fill_storage(page)
    worker.say("Fine.")
    ask(page)
    expect(reply(page)).to_have_text("Fine.")
    expect(page.get_by_role("alert")).to_contain_text("not being saved")


def test_on_a_phone_nothing_overflows_and_the_panels_open_over_the_chat(page, worker):
    page.set_viewport_size({"width": 320, "height": 640})
    worker.say(f"{'w' * 200}\n\n```\n{'code ' * 60}\n```")
    ask(page, "u" * 200)
    for selector in ("html", "#scroller"):
        assert page.locator(selector).evaluate("node => node.scrollWidth") == 320
    expect(page.locator("#fleet")).to_be_hidden()
    button(page, "Fleet").press("Enter")
    expect(page.locator(".slot")).to_have_count(4)
    page.keyboard.press("Escape")
    expect(page.locator("#fleet")).to_be_hidden()
