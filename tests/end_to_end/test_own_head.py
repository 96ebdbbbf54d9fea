"""`paceline up` on a hybrid that has an MTP head in its file, as Qwen3.5 does."""

import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.heads import write_pair
from tests.support.processes import Server
from tests.support.requests import Stream, chat


def test_the_head_needs_no_flag_and_the_text_is_that_with_no_draft(tmp_path, cleanup):
    model = write_pair(tmp_path, "mtp-hybrid").target

    def replies(*flags):
        server = Server("up", "-m", model, "-t", "1", "-ctk", "f32", "-ctv", "f32", *flags)
        cleanup.callback(server.close)

        def reply(seed):
            body = chat(max_tokens=40, ignore_eos=True, temperature=0.8, seed=seed)
            return Stream(server, body).finish().text

        with ThreadPoolExecutor(4) as clients:
            return server, list(clients.map(reply, range(4)))

    server, texts = replies()
    assert "lookup, recall and the mtp head will propose" in server.output
    assert re.search(r"mtp head: in the target's file", server.output)
    assert len(set(texts)) > 1
    assert texts == replies("--speculate", "off")[1]
