"""The chat page shows how much of a long prompt has been read."""

import re

from playwright.sync_api import expect

from tests.end_to_end.browser.actions import TEN, reply, send


def test_a_long_prompt_shows_its_progress_also_after_a_reload(page, worker):
    worker.say(TEN)
    worker.hold()
    send(page, "word " * 1200)
    bar = page.get_by_role("progressbar", name="Prompt read")
    expect(
        page.get_by_text(re.compile(r"Reading the prompt: 0 of 1,2\d\d tokens$"))
    ).to_be_visible()
    expect(bar).to_have_attribute("value", "0")

    def expect_one_more_chunk():
        worker.allow()
        worker.wait_until_held()
        read = sum(len(span.tokens) for (span,) in worker.target.passes[:-1])
        text = rf"Reading the prompt: {read} of 1,2\d\d tokens, about \d+ s left"
        expect(page.get_by_text(re.compile(text))).to_be_visible()
        assert read / 1300 < float(bar.get_attribute("value")) < read / 1200

    expect_one_more_chunk()
    page.reload()
    expect_one_more_chunk()
    worker.release()
    expect(reply(page)).to_have_text(TEN)
    expect(bar).to_have_count(0)
