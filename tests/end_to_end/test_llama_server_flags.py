"""Command lines that were written for llama-server."""

import re
import shutil

import pytest

from paceline.bench.processes import free_port
from tests.support.processes import SMALL_BATCHES, Server, run_paceline
from tests.support.requests import Stream, chat
from tests.support.shards import split_gguf
from worker.backend.llama import devices

# Each line is as its author wrote it, except for the address, the port and the draft's device.
FIRST = (
    "--port PORT -ngl 99 -c 4096 -fa -ctk q8_0 -ctv q8_0 --host 127.0.0.1 -md DRAFT --draft-max 24 "
    "--draft-min 1 --draft-p-min 0.8 --temp 0.1 -ngld 99 --parallel 2 -m TARGET"
)
SECOND = (
    "-m TARGET -md DRAFT -ngl 99 -ngld 99 -fa --port PORT -c 32768 --draft-max 16 --draft-min 5 "
    "--cache-reuse 256"
)
THIRD = (
    "-a coder --host 127.0.0.1 --port PORT -b 512 -ub 256 -ts 10,6 --threads 8 -ngl 99 -c 32768 "
    "--flash-attn --cache-type-k q8_0 --cache-type-v q8_0 -m TARGET -md DRAFT -devd DEVICE "
    "-ngld 99 --draft-max 10 --draft-min 4 --top-k 4"
)
PASSAGE = "The quick brown fox jumps over the lazy dog, and then it runs far into the dark forest."


@pytest.fixture
def up(cleanup):
    def start(*arguments, **options):
        server = Server("up", *arguments, **options)
        cleanup.callback(server.close)
        return server

    return start


@pytest.fixture
def run_line(up, medium_model, small_model):
    def run(line):
        port, gpus = free_port(), list(devices.gpus())
        values = {"PORT": port, "TARGET": medium_model, "DRAFT": small_model}
        values |= {
            "DEVICE": gpus[-1] if gpus else "none",
            "10,6": "10" if len(gpus) == 1 else "10,6",
        }
        # A line that sets its own batch size overrides this, since the last flag wins.
        server = up(*SMALL_BATCHES, *(values.get(word, word) for word in line.split()))
        assert server.url == f"http://127.0.0.1:{port}"
        reply = Stream(server, chat(f"Repeat this exactly: {PASSAGE}", max_tokens=20)).finish()
        assert "quick brown fox" in reply.text
        return server

    return run


def defaults(server):
    return server.get("/props")["default_generation_settings"]["params"]


def assert_logged(server, *patterns):
    for pattern in patterns:
        assert re.search(pattern, server.output), server.output


def test_a_line_with_draft_bounds_and_a_quantized_cache_takes_effect(run_line):
    server = run_line(FIRST)
    pool = r"4096 KV cells \(K q8_0, V q8_0\), flash attention on"
    assert_logged(server, f"target: .*{pool}", f"draft model: .*{pool}")
    assert_logged(server, "propose 1 to 24 tokens a step, each with a confidence of 0.8")
    assert (len(server.get("/slots")), defaults(server)["temperature"]) == (2, 0.1)


def test_a_line_with_a_long_context_and_cache_reuse_takes_effect(run_line):
    server = run_line(SECOND)
    assert_logged(
        server, "target: .*32768 KV cells .* flash attention on", "propose 5 to 16 tokens"
    )
    assert_logged(server, "chunks of 256 tokens or more are reused")


def test_a_line_with_an_alias_batch_sizes_and_devices_takes_effect(run_line):
    server = run_line(THIRD)
    pool = r"8 threads, 32768 KV cells \(K q8_0, V q8_0\), flash attention on, 256 tokens a batch"
    assert_logged(server, f"target: .*{pool}", f"draft model: .*{pool}", "propose 4 to 10 tokens")
    assert [model["id"] for model in server.get("/v1/models")["data"]] == ["coder"]
    assert defaults(server)["top_k"] == 4


def test_todays_spellings_and_a_path_as_people_have_them(up, tiny_model, tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    shutil.copy(tiny_model, folder / "coder:32b-q8_0.gguf")
    split_gguf(tiny_model, folder, 3)
    (folder / "keys.txt").write_bytes(b"\xef\xbb\xbf# ours\r\nfirst\r\n\r\nsecond\r\n")
    (folder / "t.jinja").write_text("{{ greeting }} {{ name }}")
    line = (
        "-fa on --jinja -cb --spec-type draft-simple --spec-draft-n-max 5 -n 7 -s 3 -t 1 --no-mmap"
    )
    server = up(
        *line.split(),
        *("--rope-scale", "4", "-c", "2048"),
        *("-m", "~/mes modèles/coder:32b-q8_0.gguf", "-md", folder / "split-00001-of-00003.gguf"),
        *("--api-key-file", folder / "keys.txt", "--chat-template-file", folder / "t.jinja"),
        *("--chat-template-kwargs", '{"greeting": "Hi", "name": "you"}', "--repeat-penalty", "1.5"),
        key="second",
        variables={"HOME": str(tmp_path)},
    )
    assert_logged(server, "draft model will propose up to 5 tokens")
    assert server.get("/v1/models")["data"][0]["id"] == "coder:32b-q8_0"
    assert server.http.get("/v1/models", headers={"Authorization": "Bearer #"}).status_code == 401
    body = chat(temperature=1, ignore_eos=True)
    first, second = (server.http.post("/v1/chat/completions", json=body).json() for _ in range(2))
    assert (first["usage"]["completion_tokens"], first["choices"]) == (7, second["choices"])
    assert server.get("/props")["default_generation_settings"]["n_ctx"] == 2048  # trained on 512
    assert defaults(server)["repeat_penalty"] == 1.5
    rendered = server.http.post("/apply-template", json=chat(chat_template_kwargs={"name": "me"}))
    assert rendered.json()["prompt"].endswith("Hi me")


def test_up_divides_the_cores_among_its_workers(up, tiny_model):
    def threads(server):
        return list(map(int, re.findall(r"target: .* (\d+) threads", server.output)))

    (alone,) = threads(up("-m", tiny_model))
    assert sum(threads(up("-m", tiny_model, "--workers", "2"))) == max(alone, 2)


def test_devices_are_listed():
    done = run_paceline("up", "--list-devices")
    assert done.returncode == 0
    assert [line.split(":")[0].strip() for line in done.stdout.splitlines()[1:]] == [
        *devices.gpus(),
        "none",
    ]
