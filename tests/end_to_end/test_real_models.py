"""`paceline up` with the 360M as target and the 135M as draft, used through the openai SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import SMALL_BATCHES, Server, run_paceline
from tests.support.requests import Stream, chat, user
from tests.support.waiting import wait_for

STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def server(medium_model, small_model):
    models = ("-m", medium_model, "-md", small_model)
    server = Server("up", *models, "-a", "smol", "--speculate", "3", *SMALL_BATCHES)
    yield server
    server.close()


def ask(server, text, **options):
    options = {"temperature": 0, "max_tokens": 24} | options
    return server.sdk.chat.completions.create(model="smol", messages=user(text), **options)


def text_of(reply):
    return reply.choices[0].message.content


def test_a_streamed_reply_is_right_and_was_drafted(server):
    chunks = list(ask(server, "What is the capital of France?", stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].timings["draft_n_accepted"] > 0


def test_a_prediction_is_used_and_changes_no_text(server):
    question = "List the twelve months of the year, separated by commas."
    plain = ask(server, question, max_tokens=40)
    content = text_of(plain).replace("May", "Maybe not")
    assert content != text_of(plain)
    reply = ask(server, question, max_tokens=40, prediction={"type": "content", "content": content})
    counts = reply.usage.completion_tokens_details
    assert text_of(reply) == text_of(plain)
    assert counts.accepted_prediction_tokens > reply.usage.completion_tokens / 3
    assert counts.rejected_prediction_tokens < counts.accepted_prediction_tokens


def test_a_plain_completion_continues_its_prompt(server):
    reply = server.sdk.completions.create(
        model="smol", prompt="Monday, Tuesday, Wednesday,", temperature=0, stop=" Saturday"
    )
    assert reply.choices[0].text == " Thursday, Friday,"


def test_six_clients_on_four_slots_each_get_their_own_answer(server):
    def count_on(start):
        prompt = ", ".join(str(start + n) for n in range(5)) + ","
        options = {"model": "smol", "temperature": 0, "max_tokens": 12}
        return server.sdk.completions.create(prompt=prompt, **options).choices[0].text

    starts = range(11, 71, 10)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count_on, starts)) == [f" {n + 5}, {n + 6}, {n + 7}," for n in starts]


def test_a_seed_repeats_a_sampled_reply(server):
    first, again, other = (text_of(ask(server, STORY, temperature=1, seed=s)) for s in (1, 1, 2))
    assert first == again != other


def test_a_bias_reaches_the_sampler(server):
    reply = ask(server, "Hi", logit_bias={"2": 100})  # the end of a turn
    assert (text_of(reply), reply.usage.completion_tokens) == ("", 1)


@pytest.mark.parametrize("how", ["stop", "disconnect"])
def test_stop_frees_the_slot_in_both_models(server, how):
    stream = Stream(server, chat(STORY, ignore_eos=True))
    for _ in range(3):
        stream.read_chunk()
    (slot,) = server.busy_slots()
    assert min(slot["kv_cells"], slot["draft_kv_cells"]) > 30
    if how == "stop":
        server.http.post(f"/v1/requests/{stream.id}/stop")
        assert stream.finish().finish_reason == "abort"
    else:
        stream.response.close()
        wait_for(lambda: server.state_of(stream.id) == "finished")
    slots = server.get("/slots")
    assert [(s["is_processing"], s["kv_cells"], s["draft_kv_cells"]) for s in slots] == [
        (False, 0, 0)
    ] * 4


def test_bench_compares_two_servers(server, tmp_path):
    workload = tmp_path / "workload.jsonl"
    workload.write_text(json.dumps({"prompt": STORY}))
    urls = (f"a={server.url}", f"b={server.url}/v1/")
    done = run_paceline(
        "bench", *urls, "--workload", workload, "--requests=3", "--max-tokens=8", "--json"
    )
    first, second = json.loads(done.stdout)
    assert (first["server"], first["tokens"], first["decode_ratios"]) == ("a", 24, {})
    assert 0 < second["acceptance"] <= 1
    assert second["decode_ratios"]["a"]["value"] == pytest.approx(
        second["decode_tps"] / first["decode_tps"]
    )
    table = run_paceline(
        "bench", server.url, "--requests=2", "--clients=2", "--max-tokens=4"
    ).stdout
    assert "2 / 8" in table
