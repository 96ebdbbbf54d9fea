"""The example in docs/web-chats.md, run as it stands from a page of another origin."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import Error, expect

from tests.support.processes import ROOT, Server
from tests.support.requests import CHAT
from tests.support.waiting import wait_for

START = """async ([server, text]) => {
    const { chat } = await import("./example.js");
    const append = (piece) => document.querySelector("p").append(piece);
    window.reply = await chat(server, [{ role: "user", content: text }], append);
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (example,) = re.findall(r"(?s)```js\n(export .*?)```", (ROOT / "docs/web-chats.md").read_text())
    (folder / "example.js").write_text(example)
    (folder / "index.html").write_text("<p></p>")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def gateway(broker, site):
    server = Server(
        "gateway", "--redis-url", broker.url, "--cors-origins", f"https://a.test,{site}/"
    )
    yield server
    server.close()


@pytest.fixture
def page(context, site):
    page = context.new_page()
    page.goto(site)
    return page


def test_the_example_streams_a_reply_and_reports_an_error(page, gateway, worker):
    worker.say("안녕 one two three four five.")
    page.evaluate(START, [gateway.url, "Hi"])
    assert page.evaluate("reply.done") == "stop"
    expect(page.locator("p")).to_have_text("안녕 one two three four five.")
    with pytest.raises(Error, match="the context holds 2048"):
        page.evaluate(START, [gateway.url, " cat" * 3000])


@pytest.mark.parametrize("how", ["stop", "abort"])
def test_the_example_frees_the_slot(page, gateway, worker, how):
    worker.hold()
    page.evaluate(START, [gateway.url, "Hi"])
    worker.allow()
    expect(page.locator("p")).not_to_be_empty()
    request_id = page.evaluate("reply.id")
    page.evaluate(f"reply.{how}()")
    worker.wait_for_cancel(request_id)
    worker.release()
    assert page.evaluate("reply.done") == "abort"
    wait_for(lambda: gateway.busy_slots() == [])
    gateway.wait_for_line(f"{request_id} .* outcome={'abort' if how == 'stop' else 'disconnect'}")


def test_other_origins_are_refused_and_so_are_all_by_default(page, broker, gateway, cleanup):
    asking = {"Access-Control-Request-Method": "POST", "Origin": "https://b.test"}
    assert "Access-Control-Allow-Origin" not in gateway.http.options(CHAT, headers=asking).headers
    closed = Server("gateway", "--redis-url", broker.url)
    cleanup.callback(closed.close)
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate(START, [closed.url, "Hi"])
