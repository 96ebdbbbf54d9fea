"""Images on the chat page: attaching them, what is sent, and what the browser keeps."""

import json

import pytest
from playwright.sync_api import expect

from common.broker.connection import connect
from common.broker.up_side import UpBroker
from common.protocol.listing import ListedModel, Listing
from tests.end_to_end.browser.actions import (
    ON_BOTH_SCREENS,
    ask,
    button,
    click_in_chats,
    expect_messages,
    open_tab,
)
from tests.end_to_end.browser.test_editing import storage, store
from tests.support.image_files import png, sideways_photo
from tests.support.waiting import wait_for

# Gives a file to the page as a paste or a drop does.
_HAND_OVER = """([kind, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const Event = kind === "paste" ? ClipboardEvent : DragEvent;
    document.getElementById("message").dispatchEvent(new Event(kind, options));
}"""
_COUNT_STORED = """() => new Promise((resolve) => {
    indexedDB.open("paceline").onsuccess = ({ target }) => {
        const count = target.result.transaction("images").objectStore("images").count();
        count.onsuccess = () => resolve(count.result);
    };
})"""


@pytest.fixture
def worker(start_worker):
    worker = start_worker(sees=True)
    worker.say("A flag.")
    return worker


def pick(page, **files):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach images").press("Enter")
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/jpeg", "buffer": data} for name, data in files.items()]
    )


def hand_over(page, kind, name, data):
    page.evaluate(_HAND_OVER, [kind, name, list(data)])


def expect_pictures(page, within, *names):
    pictures = page.locator(f"{within} img")
    expect(pictures).to_have_count(len(names))
    for picture, name in zip(pictures.all(), names, strict=True):
        expect(picture).to_have_attribute("alt", name)
        expect(picture).not_to_have_js_property("naturalWidth", 0)


def seen(worker):
    return [(image.width, image.height) for image in worker.projector.prompts.pop()]


def versions(page):
    return {key.split(".")[1]: json.loads(text)["version"] for key, text in storage(page).items()}


@ON_BOTH_SCREENS
def test_picked_pasted_and_dropped_images_are_sent_and_outlast_a_reload(worker, page):
    pick(page, photo=sideways_photo(3000, 2000), broken=b"no image", other=png(20))
    expect(page.locator("#notice")).to_contain_text("“broken” is not an image")
    hand_over(page, "paste", "pasted", png(30))
    hand_over(page, "drop", "dropped", png(40))
    expect_pictures(page, "#attached", "photo", "other", "pasted", "dropped")
    button(page, "Remove “other”").press("Enter")
    wait_for(lambda: page.evaluate(_COUNT_STORED) == 3)
    page.reload()
    expect_pictures(page, "#attached", "photo", "pasted", "dropped")
    assert versions(page) == {"draft": 2}

    ask(page, "")
    assert seen(worker) == [(2508, 1672), (30, 60), (40, 60)]
    expect(page.locator("#attached")).to_be_hidden()
    expect_pictures(open_tab(page), "article.user", "photo", "pasted", "dropped")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert (versions(page), len(json.dumps(storage(page))) < 2000) == ({"chat": 3}, True)

    page.on("dialog", lambda dialog: dialog.accept())
    click_in_chats(page, "Delete “photo”")
    wait_for(lambda: page.evaluate(_COUNT_STORED) == 0)


def test_an_old_chat_takes_images_which_regenerate_and_edit_keep(worker, page):
    answer = {"role": "assistant", "content": "Yes", "origins": [], "figures": {}, "finish": "stop"}
    messages = [{"role": "user", "content": "Old?"}, answer]
    store(page, {"paceline.chat.a": json.dumps({"version": 1, "id": "a", "messages": messages})})
    page.reload()
    button(page, "Old?").click()
    pick(page, one=png(20), two=png(30))
    ask(page, "And these?")
    assert (seen(worker), versions(page)) == ([(20, 60), (30, 60)], {"chat": 3})
    page.reload()
    expect_messages(page, "Old?", "Yes", "And these?", "A flag.")

    button(page, "Regenerate").click()
    expect(button(page, "Previous reply")).to_be_visible()
    assert seen(worker) == [(20, 60), (30, 60)]
    button(page, "Edit").last.click()
    button(page, "Remove “one”").click()
    button(page, "Send again").click()
    expect(button(page, "Previous version")).to_be_visible()
    expect_pictures(page, "article.user", "two")
    assert seen(worker) == [(30, 60)]
    button(page, "Previous version").click()
    expect_pictures(page, "article.user", "one", "two")


def test_a_refused_image_goes_back_and_a_lost_one_becomes_a_note(worker, page):
    pick(page, wide=png(16_000, 1), wider=png(16_001, 1))
    page.get_by_label("Message").fill("Look")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("Look")
    button(page, "Remove “wider”").click()
    ask(page, "Look")
    page.evaluate("() => { indexedDB.deleteDatabase('paceline') }")
    page.reload()
    expect(page.locator("article.user")).to_contain_text("“wide” is no longer stored")
    assert "image left out" in ask(page, "Again")["messages"][0]["content"][0]["text"]


def choose_model(page, label):
    button(page, "Settings").click()
    page.locator("[name=model]").select_option(label=label)
    button(page, "Done").click()


def test_a_chat_goes_on_with_a_model_that_cannot_see(worker, start_worker, page):
    start_worker(name="words").say("Only words.")
    choose_model(page, "scripted (sees images)")
    pick(page, flag=png())
    ask(page, "Look")
    choose_model(page, "words")
    expect(button(page, "Attach images")).to_be_hidden()
    expect(page.locator("#blind")).to_contain_text("words reads only text")
    hand_over(page, "paste", "another", png())
    expect(page.locator("#notice")).to_contain_text("Choose a model that sees images")
    ask(page, "Go on")
    expect_messages(page, "Look", "A flag.", "Go on", "Only words.")


def test_only_chat_models_are_offered_and_one_shows_that_it_is_loading(page, broker, cleanup):
    models = [
        ListedModel(name="vectors", state="unloaded", abilities=("embedding",)),
        ListedModel(name="large", state="loading", abilities=("completion",)),
    ]
    up = UpBroker(connect(broker.url))
    up.exchange(Listing(name=up.name, models=models, capacity={}), {}, [], seconds=300)
    cleanup.callback(up.withdraw)
    choose_model(page, "large (loading)")
    expect(page.locator("[name=model] option")).to_have_count(2)
    page.get_by_label("Message").fill("Hi")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Loading large…")).to_be_visible()
    button(page, "Stop").click()
