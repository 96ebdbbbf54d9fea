"""Images in every dialect, through the real SDKs and Redis, on a scripted model."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from common.broker.connection import connect
from common.broker.rq_records import PREFIX_HASHES_FIELD
from tests.support.image_files import (
    anthropic_part,
    encoded,
    openai_part,
    png,
    responses_part,
    saved,
    sideways_photo,
    text_part,
    two_colours,
)
from tests.support.requests import CHAT, Resumed, Stream, chat, refusal, user
from tests.support.tools import PARIS, TOOLS, hermes_call, template
from tests.support.waiting import wait_for

SMALL, WIDE = png(100), png(30_000, 1)  # of 10 cells, and of most of the context
LOOK, SEEN = text_part("Look"), {"role": "assistant", "content": "Seen."}
CALL = {"role": "assistant", "tool_calls": [{"id": "t", "function": {"name": "clock"}}]}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "clock"}]}


@pytest.fixture
def worker(start_worker):
    worker = start_worker(sees=True, template=template())
    worker.say("A flag.")
    return worker


@pytest.fixture
def claude(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)


def widths(worker):
    return [image.width for image in worker.projector.prompts[-1]]


def prompt_of(server, messages):
    return server.http.post("/apply-template", json={"messages": messages}).json()["prompt"]


def test_every_dialect_gives_the_worker_the_same_prompt_and_counts_its_image(
    gateway, worker, claude
):
    sdk, options = gateway.sdk, {"model": "any", "temperature": 0}
    messages = user([openai_part(SMALL), LOOK])
    size = sdk.chat.completions.create(messages=user("Look"), **options).usage.prompt_tokens + 10

    whole = sdk.chat.completions.create(messages=messages, **options)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == ("A flag.", size)
    stream = Stream(gateway, chat(messages=messages, stream_options={"include_usage": True}))
    for each in (stream.finish(), Resumed(gateway, stream.id).finish()):
        assert (each.text, each.chunks[-1]["usage"]["prompt_tokens"]) == ("A flag.", size)
    assert gateway.get(f"/v1/requests/{stream.id}")["prompt_tokens"] == size

    items = user([responses_part(SMALL), {"type": "input_text", "text": "Look"}])
    with sdk.responses.stream(input=items, extra_body={"return_progress": True}, **options) as it:
        assert it.get_final_response().usage.input_tokens == size
    assert sdk.responses.input_tokens.count(input=items).input_tokens == size

    turns = {"model": "any", "messages": user([anthropic_part(SMALL), LOOK])}
    start, *_ = claude.messages.create(**turns, max_tokens=9, stream=True)
    assert start.message.usage.input_tokens == size
    assert claude.messages.count_tokens(**turns).input_tokens == size

    props, text = gateway.get("/props"), prompt_of(gateway, messages)
    assert props["modalities"]["vision"]
    assert f"user\n{props['media_marker']}Look" in text
    raw = {"prompt_string": text, "multimodal_data": [encoded(SMALL)]}
    answers = gateway.http.post("/completion", json={"prompt": ["Hi", raw], "n_predict": 1}).json()
    assert [answer["tokens_evaluated"] for answer in answers] == [1, size]
    assert len({(image.at, image.hash) for (image,) in worker.projector.prompts}) == 1


def test_an_image_in_a_tools_result_is_seen_or_else_becomes_a_note(
    gateway, worker, start_worker, claude
):
    def results(image):
        return [*user("Go"), CALL, {"role": "tool", "tool_call_id": "t", "content": [LOOK, image]}]

    worker.say("<think>\nHm.\n</think>\n\n" + hermes_call("weather", PARIS))
    options = {"model": "scripted", "temperature": 0}
    (choice,) = gateway.sdk.chat.completions.create(
        messages=results(openai_part(png(20))), tools=TOOLS, tool_choice="required", **options
    ).choices
    assert (widths(worker), choice.finish_reason) == ([20], "tool_calls")
    result = {"type": "tool_result", "tool_use_id": "t", "content": [anthropic_part(png(30))]}
    turns = [*user([anthropic_part(SMALL)]), *user("Go"), USE, *user([result])]
    claude.messages.create(model="any", messages=turns, max_tokens=1)
    assert widths(worker) == [100, 30]
    output = {"type": "function_call_output", "call_id": "t", "output": [responses_part(png(40))]}
    gateway.sdk.responses.create(input=[*user("Go"), output], **options)
    assert widths(worker) == [40]

    worker.stop()
    start_worker(template=template())
    wait_for(lambda: not gateway.get("/props")["modalities"]["vision"])
    note = "Look\n(image left out: this model reads only text)<"
    assert note in prompt_of(gateway, results(openai_part(SMALL)))


def test_a_text_model_refuses_only_a_new_image_and_the_chat_goes_on(gateway, start_worker, claude):
    start_worker().say("Fine.")
    wait_for(lambda: not gateway.get("/props")["modalities"]["vision"])
    question = user([LOOK, openai_part(SMALL), openai_part(SMALL), LOOK])
    answer = gateway.http.post(CHAT, json=chat(messages=question, stream=True))
    assert refusal(answer) == (400, "unsupported")
    assert "`messages[0].content[1]` is an image, and scripted reads only text" in answer.text
    with pytest.raises(anthropic.BadRequestError, match="Could not process image"):
        claude.messages.create(model="any", max_tokens=1, messages=user([anthropic_part(SMALL)]))
    note = "(image left out: this model reads only text)\n"
    for later in ([SEEN, *user("And?")], user("Never mind.")):
        assert Stream(gateway, chat(messages=question + later)).finish().text == "Fine."
        assert f"Look\n{note * 2}Look" in prompt_of(gateway, question + later)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (openai_part(sideways_photo()[:-99]), "is damaged or truncated"),
        ({"type": "image_url", "image_url": "http://127.0.0.1/a.png"}, "is an address"),
        ({"type": "image", "source": {"type": "url", "url": "file:a.png"}}, "is an address"),
        ({"type": "input_image", "file_id": "f"}, "has no image data"),
    ],
)
def test_a_bad_image_costs_one_400_and_is_a_note_afterwards(gateway, worker, part, cause):
    question = user([openai_part(SMALL), part])
    answer = gateway.http.post(CHAT, json=chat(messages=question))
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "messages[0].content[1]")
    assert cause in answer.text
    later = [*question, *user("Just the first, then.")]
    assert Stream(gateway, chat(messages=later)).finish().text == "A flag."
    assert f"<__media__>\n(image left out: it {cause}" in prompt_of(gateway, later)


def test_an_image_is_counted_by_the_model_that_would_see_it(start_worker, claude):
    start_worker(name="blind")
    seeing = start_worker(name="seeing", sees=True)
    claude.messages.count_tokens(model="any", messages=user([anthropic_part(SMALL)]))
    assert (widths(seeing), seeing.target.passes) == ([100], [])


def test_a_count_puts_no_image_into_redis_and_waits_for_no_particular_worker(
    gateway, start_worker, broker
):
    redis, worker = connect(broker.url), start_worker(sees=True, slots=1)
    worker.hold()
    running = Stream(gateway, chat(max_tokens=1))
    worker.wait_until_held()
    body = chat(messages=user([openai_part(WIDE)]))
    with ThreadPoolExecutor() as threads:
        counting = threads.submit(gateway.http.post, f"{CHAT}/input_tokens", json=body)
        (job,) = wait_for(lambda: redis.keys("rq:job:*count-*"))
        held = redis.keys("paceline:images:*"), redis.hget(job, PREFIX_HASHES_FIELD)
        worker.release()
    assert (held, running.finish().text != "") == (([], None), True)
    assert counting.result().json()["input_tokens"] > 1638


def test_a_model_sees_if_any_of_its_workers_does(gateway, worker, start_worker):
    start_worker(cells=1024, template=template())  # the smaller context makes its card the model's
    wait_for(lambda: gateway.get("/props")["default_generation_settings"]["n_ctx"] == 1024)
    assert Stream(gateway, chat(messages=user([openai_part(SMALL)]))).finish().text == "A flag."


def test_a_documents_images_are_seen(worker, claude):
    source = {"type": "content", "content": [LOOK, anthropic_part(SMALL)]}
    document = {"type": "document", "title": "Flags", "source": source}
    claude.messages.create(model="any", messages=user([document]), max_tokens=1)
    assert widths(worker) == [100]


def test_a_long_chat_loses_its_oldest_images_several_at_a_time(gateway, worker):
    messages, oldest = [], []
    for width in range(1, 42):
        messages += [SEEN, *user([openai_part(png(width))])]
        if width in (32, 33, 40, 41):
            gateway.http.post(CHAT, json=chat(messages=messages, max_tokens=1)).raise_for_status()
            oldest.append(widths(worker)[0])
            assert widths(worker) == list(range(oldest[-1], width + 1))
    assert oldest == [1, 9, 9, 17]


def test_a_file_that_ended_a_decoder_is_tried_again_only_as_a_new_image(start_gateway, worker):
    server = start_gateway()
    server.wait_for_workers(1)
    others = set(psutil.Process(server.process.pid).children())
    question = user([openai_part(SMALL)])
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(server.http.post, CHAT, json=chat(messages=question))
        (decoder,) = wait_for(lambda: set(psutil.Process(server.process.pid).children()) - others)
        decoder.kill()  # long before it has loaded its modules
    assert (asking.result().status_code, "crashed" in asking.result().text) == (400, True)
    later = [*question, SEEN, *user("And?")]
    assert "(image left out: it could not be decoded" in prompt_of(server, later)
    assert Stream(server, chat(messages=question)).finish().text == "A flag."
    assert "<__media__>" in prompt_of(server, later)


def test_a_large_body_is_read_whole_and_its_faults_are_named(gateway, worker):
    text = '\\"[[[[[[[ \U0001f600\\' * 100_000  # the body is cut into pieces among these escapes
    photo = openai_part(SMALL + bytes(7 * 2**20))
    body = json.dumps({"messages": user([photo, text_part(f"{text}\ud83d")])})
    prompt = gateway.http.post("/apply-template", content=body).json()["prompt"]
    assert prompt.count(f"<__media__>{text}\ufffd<") == 1
    answer = gateway.http.post(CHAT, content=body[:-1] + ",}")
    assert (answer.status_code, "trailing comma" in answer.text) == (400, True)


def test_images_that_overflow_the_context_are_a_400_even_in_a_stream(gateway, worker, claude):
    turns = {"model": "any", "messages": user([anthropic_part(WIDE)] * 2)}
    size = claude.messages.count_tokens(**turns).input_tokens
    assert size > 2048
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {size} tokens > 2047"):
        claude.messages.create(**turns, max_tokens=1, stream=True)
    messages = user([openai_part(WIDE)] * 2)
    for is_streamed in (False, True):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
            gateway.sdk.chat.completions.create(model="any", messages=messages, stream=is_streamed)


def test_a_stored_conversation_keeps_its_photo_scaled_down(gateway, worker, broker):
    photo = sideways_photo(3000, 2000) + bytes(9 * 2**20)  # more than a body of text may have
    first = gateway.sdk.responses.create(model="any", input=user([responses_part(photo)]))
    second = gateway.sdk.responses.create(
        model="any", previous_response_id=first.id, input=user([responses_part(SMALL)])
    )
    (seen,), (again, _) = worker.projector.prompts
    assert (seen.width, seen.height, seen) == (2508, 1672, again)
    redis = connect(broker.url)
    assert redis.strlen(f"paceline:conversation:{second.id}") < 2**20
    assert refusal(gateway.http.post(CHAT, json=chat("x" * 2**23))) == (413, "body_too_large")


def test_the_oldest_images_make_room_when_all_are_too_large_together(gateway, worker):
    heavy = [responses_part(png(width) + bytes(3_700_000)) for width in range(10, 80, 10)]
    with pytest.raises(openai.BadRequestError, match=r"content\[6\]` takes .* past 24 MiB"):
        gateway.sdk.responses.create(model="any", input=user(heavy))
    gateway.sdk.responses.create(model="any", input=[*user(heavy[:6]), SEEN, *user(heavy[6:])])
    assert widths(worker) == [20, 30, 40, 50, 60, 70]


def test_choices_share_one_copy_in_redis_until_the_last_has_ended(gateway, start_worker, broker):
    redis, worker = connect(broker.url), start_worker(sees=True, slots=1)
    worker.hold()
    file = SMALL + bytes(range(256)) * 400
    stream = Stream(gateway, chat(messages=user([openai_part(file)]), n=3, max_tokens=1))
    (key,) = redis.keys("paceline:images:*")
    assert (redis.hvals(key).count(file), redis.ttl(key) > 0) == (1, True)
    assert max(redis.hstrlen(job, "data") for job in redis.keys("rq:job:*")) < 2000
    assert len(file) < int(redis.hget("paceline:account:requests:", "*")) < 2 * len(file)
    worker.release()
    assert "error" not in stream.finish().chunks[-1]
    assert [images[0].data for images in worker.projector.prompts] == [file] * 3
    assert not redis.exists(key)


def test_another_worker_that_sees_takes_the_reply_over(gateway, worker, start_worker):
    worker.say(text := "One two three four five six seven eight nine ten.")
    worker.hold()
    stream = Stream(gateway, chat(messages=user([openai_part(SMALL)])))
    worker.allow(3)
    stream.read_chunk()
    blind, successor = start_worker(template=template()), start_worker(sees=True)
    successor.say(text)
    worker.stop()
    assert stream.finish().text == text
    assert (successor.projector.prompts, blind.target.passes) == (worker.projector.prompts, [])


def test_a_chat_is_decoded_once_keeps_its_last_images_and_logs_none(start_gateway, worker):
    server = start_gateway("--max-images", "2", "--log-prompts")
    server.wait_for_workers(1)
    files = [saved(two_colours(width), "WEBP") for width in (10, 20, 30)]
    answer = server.http.post(CHAT, json=chat(messages=user(list(map(openai_part, files)))))
    assert (answer.status_code, "content[2]` is one more than the 2" in answer.text) == (400, True)

    others = set(psutil.Process(server.process.pid).children())
    messages = [each for file in files for each in (SEEN, *user([openai_part(file)]))]
    Stream(server, chat(messages=messages)).finish()
    assert widths(worker) == [20, 30]
    (decoder,) = set(psutil.Process(server.process.pid).children()) - others
    decoder.suspend()
    try:
        assert Stream(server, chat(messages=[*messages, SEEN, *user("And?")])).finish().text
    finally:
        decoder.kill()
    wait_for(lambda: not decoder.is_running())
    assert Stream(server, chat(messages=user([openai_part(SMALL)]))).finish().text == "A flag."
    assert "And?" in server.output
    assert not any(encoded(file)[20:50] in server.output for file in files)


@pytest.mark.parametrize(
    ("text", "fields", "problem"),
    [
        ("None", {}, "has 1 images, and `prompt_string` has 0"),
        ("Last <__media__>", {}, "some text must follow"),
        ("<__media__> is", {"echo": True}, "cannot be used with images"),
    ],
)
def test_a_raw_prompt_must_place_each_image(gateway, worker, text, fields, problem):
    prompt = {"prompt_string": text, "multimodal_data": [encoded(SMALL)]}
    answer = gateway.http.post("/v1/completions", content=json.dumps({"prompt": prompt} | fields))
    assert (answer.status_code, problem in answer.text) == (400, True)
