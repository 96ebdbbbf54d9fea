"""The prompt cache as a client sees it."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.requests import CHAT, Stream, chat, user

STORY = " ".join(f"Line {number} of the story." for number in range(40))


def ask(server, text=STORY, key=None, **fields):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = chat(text, max_tokens=4) | fields
    return server.http.post(CHAT, json=body, headers=headers).raise_for_status().json()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_usage_timings_and_metrics_report_the_cached_tokens(gateway, worker):
    first, second = ask(gateway), ask(gateway)
    length = second["usage"]["prompt_tokens"]
    assert second["choices"] == first["choices"]
    assert (cached(first), cached(second)) == (0, length - 1)
    assert (second["timings"]["cache_n"], second["timings"]["prompt_n"]) == (length - 1, 1)
    assert f"prompt_tokens_cached_total {length - 1}.0" in worker.engine.metrics.text()
    assert gateway.metric("/metrics/fleet", "kv_cells", state="used") == 0
    assert gateway.metric("/metrics/fleet", "kv_cached_cells") == worker.target.used_cells > length


@pytest.mark.parametrize("off", [False, 0])
def test_cache_prompt_false_turns_it_off(gateway, worker, off):
    replies = [ask(gateway, cache_prompt=setting) for setting in (off, True, off, None)]
    assert [cached(reply) > 0 for reply in replies] == [False, False, False, True]


@pytest.mark.parametrize("flags", [(), ("--share-cache",)])
def test_keys_share_a_cache_only_if_the_operator_says_so(start_gateway, worker, flags):
    server = start_gateway("--api-key", "one,two", *flags)
    replies = [ask(server, key=key) for key in ("one", "two", "one")]
    assert [cached(reply) > 0 for reply in replies] == [False, bool(flags), True]


@pytest.mark.parametrize("flags", [(), ("--share-cache",)])
def test_a_key_drafts_only_from_its_own_replies(start_gateway, start_worker, flags):
    start_worker(is_live=True).say("Quick brown foxes jump over lazy dogs.")
    server = start_gateway("--api-key", "one,two", *flags)

    def is_recalled(key, **fields):
        reply = ask(server, "Hi", key, max_tokens=9, token_origins=True, **fields)
        return any(each["origin"] == "recall" for each in reply["choices"][0]["origins"])

    assert [is_recalled(key) for key in ("one", "two", "one")] == [False, False, True]
    assert not is_recalled("one", cache_prompt=False)
    assert [is_recalled("one", cache_salt="team") for _ in range(2)] == [False, True]


def test_a_salt_has_a_cache_of_its_own(gateway, worker):
    replies = [ask(gateway, cache_salt=salt) for salt in ("a", "é", None, "a", "")]
    assert [cached(reply) > 0 for reply in replies] == [False, False, False, True, True]


def test_twelve_conversations_on_three_workers_reuse_their_tokens(gateway, start_worker):
    workers = [start_worker(cells=4096) for _ in range(3)]
    for worker in workers:
        worker.say("That is a fine question, and it has a long answer.")

    def converse(number):
        messages, known, counts = [], 0, []
        for turn in range(5):
            messages += user(f"Talk {number}, turn {turn}: {STORY[: 200 + 10 * number]}")
            reply = ask(gateway, messages=messages, max_tokens=30)
            messages.append(reply["choices"][0]["message"])
            counts.append((min(cached(reply), known), known))
            known = reply["usage"]["total_tokens"] - 1
        return counts

    with ThreadPoolExecutor(12) as clients:
        counts = [pair for pairs in clients.map(converse, range(12)) for pair in pairs]
    reused, reusable = map(sum, zip(*counts, strict=True))
    assert reused >= 0.9 * reusable
    assert all(worker.target.passes for worker in workers)


def test_no_conversation_is_answered_from_another(gateway, start_worker):
    """The scripted reply depends on every token before it."""
    worker = start_worker(slots=2, cells=512)

    def converse(number, **fields):
        messages, draw = user(f"{STORY[:300]} The code word is {number * 7919}."), random.Random(1)
        for _ in range(3):
            if draw.random() < 0.6:
                stream = Stream(gateway, chat(messages=messages, max_tokens=200, **fields))
                stream.read_chunk()
                stream.response.close()
            reply = ask(gateway, messages=messages, max_tokens=8, **fields)
            messages += [reply["choices"][0]["message"], *user("And the code word?")]
        return messages

    with ThreadPoolExecutor(6) as clients:
        with_cache = list(clients.map(converse, range(6)))
        assert with_cache == list(clients.map(lambda n: converse(n, cache_prompt=False), range(6)))
    assert "prompt_tokens_cached_total 0.0" not in worker.engine.metrics.text()
