"""Runs a checkout of a release, and writes its folder of fixtures.

python -m tests.compatibility.record CHECKOUT
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
from playwright.sync_api import expect

from tests.compatibility import observe, snapshot
from tests.compatibility.release import MODEL_NAME, NAMED_KEY, RELEASES, UNNAMED_KEY, Release
from tests.conftest import SMALL
from tests.support.browser import running_chromium
from tests.support.checkpoints import sentencepiece_model, write_checkpoint
from tests.support.file_host import FileHost
from tests.support.processes import PACELINE, Process, RedisServer, Server, environment
from tests.support.requests import CHAT, Stream, chat
from tests.support.waiting import wait_for

SETTINGS = f"""version = 1
alias = "{MODEL_NAME}"
ctx_size = 512
threads = 1
api-key = ["{UNNAMED_KEY}", "spare-secret"]

[gateway]
keys = "keys.toml"
top-k = 7
temp = 0.5
jinja = true

[worker]
np = 2
speculate = 3
lease = 6

[drafter]
parallel = 3
"""
KEYS = f"""version = 1

[keys]
batch = "batch-secret"

[keys.chat]
key = "{NAMED_KEY}"
max_concurrent = 16
"""

# The parser has the flags that --help hides, so this runs inside the release.
_DESCRIBE_COMMANDS = """
import json
from paceline.cli import COMMANDS, _parser
parsers = _parser()._subparsers._group_actions[0].choices
kinds = {"switches": 0, "with optional value": "?", "with value": None}
print(json.dumps({
    name: {
        "operands": [each.metavar for each in parsers[name]._actions if not each.option_strings],
        **{
            kind: " ".join(
                spelling for action in parsers[name]._actions if action.nargs == nargs
                for spelling in action.option_strings if action.dest != "help"
            )
            for kind, nargs in kinds.items()
        },
        "keys and default by variable": {
            flag.variable: [" ".join(each.lstrip("-") for each in flag.spellings), flag.default]
            for flag in command.flags
        },
    }
    for name, command in COMMANDS.items()
}))
"""

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_SHORT = {"max_tokens": 6, "ignore_eos": True, "seed": 1}
# Between them, these give nearly every field of a job a value other than its default.
_QUEUED = {
    "plain": chat(
        **_SHORT,
        temperature=0.7,
        top_p=0.9,
        min_p=0.01,
        presence_penalty=0.1,
        frequency_penalty=0.2,
        repeat_penalty=1.1,
        repeat_last_n=32,
        logit_bias={"300": 1.5, "301": False},
        stop=["never said"],
        prediction={"type": "content", "content": "the object"},
        token_origins=True,
    ),
    "background": chat(**_SHORT, priority="background", cache_prompt=False, n=2),
    "extended": chat(
        seed=1, max_tokens=40, json_schema=_SCHEMA | {"additionalProperties": False}, logprobs=True
    ),
}


class Recorder:
    def __init__(self, checkout, scratch, stack):
        commit = ["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"]
        self.release = Release(RELEASES / subprocess.check_output(commit, text=True).strip())
        self.release.folder.mkdir(parents=True)
        self.scratch, self.stack = scratch, stack
        self.variables = {"PYTHONPATH": str(checkout), "PACELINE_CACHE_DIR": f"{scratch}/cache"}

    def run(self, *arguments, program=PACELINE):
        command, variables = [*program, *arguments], environment(**self.variables)
        return subprocess.check_output(command, cwd=self.scratch, env=variables, text=True).strip()

    def start(self, kind, *arguments, **options):
        process = kind(*arguments, cwd=self.release.folder, variables=self.variables, **options)
        return self.stack.enter_context(closing(process))

    def record_commands(self):
        described = json.loads(self.run("-c", _DESCRIBE_COMMANDS, program=[sys.executable]))
        self.release.write("commands", described)

    def record_cache(self, tiny_model):
        """Returns the path of a real model."""
        with closing(FileHost()) as host:
            host.files["/tiny.gguf"] = tiny_model.read_bytes()
            self.run("pull", f"{host.url}/tiny.gguf")
        # With this padding, the tiny model is small enough to be a candidate for its own draft.
        (target := self.scratch / "target.gguf").write_bytes(tiny_model.read_bytes() * 10)
        self.start(Server, "up", "-m", target, "-md", "auto", "-t", "1")
        small_model = self.run("pull", f"{SMALL}:Q8_0")
        for pattern in ("models/*/manifest.json", "costs/*.json", "pairs/*.json"):
            for path in (self.scratch / "cache").glob(pattern):
                copy = self.release.folder / path.relative_to(self.scratch)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(path.read_text().replace(str(self.scratch), "/models"))
        return small_model

    def record_browser(self, model):
        server = self.start(Server, "up", "-m", model, "-a", MODEL_NAME, "--api-key", UNNAMED_KEY)
        settings = {"system": "Be brief.", "temperature": "0", "max_tokens": "24", "top_k": "7"}
        settings |= {"top_p": "0.9", "min_p": "0.01", "repeat_penalty": "1.1", "seed": "3"}
        with running_chromium() as browser:
            page = browser.new_page()
            page.goto(server.url)
            page.get_by_role("button", name="Settings", exact=True).click()
            for name, value in (settings | {"apiKey": UNNAMED_KEY}).items():
                page.locator(f"[name={name}]").fill(value)
            page.locator("[name=theme]").select_option("dark")
            for name in ("Done", "Settings"):  # with the key, the dialog can list the models
                page.get_by_role("button", name=name, exact=True).click()
            page.locator("[name=model]").select_option(MODEL_NAME)
            page.get_by_role("button", name="Done", exact=True).click()
            for turn, text in enumerate(("What is the capital of France?", "And of Spain?"), 1):
                page.get_by_label("Message").fill(text)
                page.keyboard.press("Enter")
                expect(page.get_by_role("button", name="Copy")).to_have_count(turn)
            stored = page.evaluate("({ ...localStorage })")
            shown = page.locator(".figures").all_text_contents()
        self.release.write("browser", {"storage": stored, "figures": shown})

    def record_fleet(self, model):
        (self.release.folder / "settings.toml").write_text(SETTINGS)
        (self.release.folder / "keys.toml").write_text(KEYS)
        redis = self.stack.enter_context(closing(RedisServer()))
        shared = ("--config", "settings.toml", "--redis-url", redis.url)
        gateway = self.start(Server, "gateway", *shared, key=NAMED_KEY)
        worker = self.start(Process, "worker", "-m", model, *shared)
        self.start(Process, "drafter", "-m", model, *shared).wait_for_line("drafting for")
        channels = observe.channel_kinds(redis.client)

        self._record_drafts(gateway, redis.client)
        finished = self._finish_requests(gateway)
        self._record_routes(gateway)
        self.release.write("metrics", observe.metrics(gateway))

        # The frozen worker keeps one request running, and leaves the later ones in the queue.
        lasting = {"grace_seconds": 300, "stream": True}
        running = chat(**_SHORT | lasting | {"max_tokens": 400, "request_id": "running"})
        streams = [Stream(gateway, running)]
        streams[0].read_chunk()
        worker.process.send_signal(signal.SIGSTOP)
        self.stack.callback(worker.process.kill)
        bodies = {name: body | lasting | {"request_id": name} for name, body in _QUEUED.items()}
        streams += [Stream(gateway, body) for body in bodies.values()]
        finished += self._end_in_the_queue(gateway)
        assert gateway.state_of("running") == "running"
        slots, keys = gateway.get("/slots"), snapshot.take(redis.client)
        for record in snapshot.of_kind(keys, "rq:worker:").values():
            if isinstance(record, dict):
                record["hostname"] = "host"
        facts = {"taken_at": time.time(), "channels": channels, "slots": slots, "queued": bodies}
        self.release.write("redis", facts | {"keys": keys})
        replies = {
            path: {"key": key, "reply": observe.reply_to(gateway, path, key)}
            for path, key in finished
        }
        self.release.write("replies", replies)

    def _record_routes(self, gateway):
        """Routes that take the same body share an entry."""
        routes = {}
        for route, fields in observe.request_fields(gateway).items():
            routes.setdefault(tuple(fields), []).append(route)
        routes[()] += ["GET /", "GET /openapi.json"]
        self.release.write("routes", {", ".join(names): each for each, names in routes.items()})

    def _record_drafts(self, gateway, redis):
        """Keeps the first message of each kind, where the kind includes its updates' kinds."""
        found = {}

        def collect():
            gateway.http.post(CHAT, json=chat(max_tokens=30, ignore_eos=True, seed=1))
            while message := spy.get_message(timeout=0.1):
                if message["type"] == "pmessage":
                    channel = message["channel"].decode().split(":")[1]
                    parts = msgspec.msgpack.decode(message["data"])
                    kinds = [f" {each[0]}" for each in parts[2]] if channel == "letters" else [""]
                    if channel != "answers" or parts[3]:  # an answer must have draft tokens
                        for kind in kinds:
                            found.setdefault(channel + kind, snapshot.as_text(message["data"]))
            return len(found) == 5

        with redis.pubsub() as spy:
            spy.psubscribe(*(f"paceline:{c}:*" for c in ("letters", "answers", "drafter-news")))
            wait_for(collect)
        for kind in ("request", "events"):  # these requests would only make the snapshot longer
            redis.delete(*redis.keys(f"paceline:{kind}:*"))
        self.release.write("drafts", dict(sorted(found.items())))

    def _finish_requests(self, gateway):
        """Returns the path and the key with which to read each request again."""

        def post(path, body, key=NAMED_KEY):
            headers = {"Authorization": f"Bearer {key}"}
            return gateway.http.post(path, json=body, headers=headers).headers["X-Request-Id"]

        detailed = chat(**_SHORT, logprobs=True, top_logprobs=2, token_origins=True)
        finished = [
            post(CHAT, detailed),
            post(CHAT, chat(grammar='root ::= "one, two"', stop=",")),
            post("/v1/completions", {"prompt": "Hi", "n": 2, **_SHORT}),
            post("/v1/messages", chat(**_SHORT)),
            post("/completion", {"prompt": "Hi", **_SHORT}),
        ]
        paths = _paths_of(finished)
        for key in (NAMED_KEY, UNNAMED_KEY):
            body = {"input": "Remember the lighthouse.", "metadata": {"topic": "sea"}}
            response_id = post("/v1/responses", body | {"grammar": 'root ::= "I will."'}, key)
            paths.append((f"/v1/responses/{response_id}", key))
        return paths

    def _end_in_the_queue(self, gateway):
        """Stops one request, and abandons another, which ends with an error."""
        stopped, abandoned = Stream(gateway, chat()), Stream(gateway, chat(grace_seconds=0.01))
        gateway.http.post(f"/v1/requests/{stopped.id}/stop")
        abandoned.response.close()
        wait_for(lambda: gateway.state_of(abandoned.id) == "finished")
        return _paths_of([stopped.id, abandoned.id])


def _paths_of(ids):
    return [(f"/v1/requests/{each}{end}", NAMED_KEY) for each in ids for end in ("", "/events")]


def record(checkout):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        recorder = Recorder(checkout, Path(scratch), stack)
        recorder.record_commands()
        # With no reasoning tags in its vocabulary or template, a grammar fixes the whole reply.
        checkpoint = Path(scratch, "checkpoint")
        write_checkpoint(checkpoint, tokenizer=sentencepiece_model(tags=()))
        (checkpoint / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
        converted = recorder.run("pull", f"{checkpoint}:F32", "--cache-dir", "converted")
        tiny_model = Path(shutil.copy(converted, f"{scratch}/tiny.gguf"))
        recorder.record_browser(recorder.record_cache(tiny_model))
        recorder.record_fleet(tiny_model)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
