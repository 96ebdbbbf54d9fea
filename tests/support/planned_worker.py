"""A worker process whose scripted model plays an agent's part, for `benchmarks.agents`.

    python -m tests.support.planned_worker REDIS_URL PLAN.json LOG.jsonl

A plan has replies, each with a cue. A prompt gets the last reply whose cue it holds, written
in a real model's format, under that model's own template. A request without tools, as for a title
or a summary, gets the plan's `aside`. Each request is logged as it ends.
"""

import json
import sys
import time
from pathlib import Path

from gguf import TokenType

from common.broker.connection import connect
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from common.protocol.card import ModelCard
from common.protocol.messages import Finished
from tests.support.scripted import ScriptedModel, engine_parts, flat_cost, sure_of
from worker.config import Caching, Timeouts
from worker.engine.engine import Engine
from worker.main import run_worker
from worker.startup import load_worker_vocabulary

MODELS = Path(sys.prefix, "share/llama.cpp/models")
# Both formats use the Qwen vocabulary of llama.cpp's tests, with their tags in place of padding.
QWEN_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
HARMONY_TAGS = "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|>"


def qwen_reply(prompt, thought, text, tool, arguments):
    reply = f"{thought}\n</think>\n\n{text}" if prompt.endswith("<think>\n") else text
    if tool:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        reply += f"<tool_call>\n<function={tool}>\n{body}</function>\n</tool_call>"
    return f"{reply}<|im_end|>"


def harmony_reply(prompt, thought, text, tool, arguments):
    reply = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>"
    if not tool:
        return f"{reply}final<|message|>{text}<|return|>"
    header = f"commentary to=functions.{tool} <|constrain|>json"
    return f"{reply}{header}<|message|>{json.dumps(arguments)}<|call|>"


FORMATS = {
    "Qwen3.5": ("Qwen3.5-4B.jinja", QWEN_TAGS, TokenType.USER_DEFINED, qwen_reply),
    "gpt-oss": ("openai-gpt-oss-120b.jinja", HARMONY_TAGS, TokenType.CONTROL, harmony_reply),
}


def with_tags(header, tags, kind):
    def stored(text):
        return len(text).to_bytes(8, "little") + text.encode()

    texts, types = header.get("tokenizer.ggml.tokens"), header.get("tokenizer.ggml.token_type")
    tokens = header.entries["tokenizer.ggml.tokens"]
    for token, tag in enumerate(tags, len(texts) - len(tags)):
        tokens, types[token] = tokens.replace(stored(texts[token]), stored(tag)), kind
    header = GgufHeader({**header.entries, "tokenizer.ggml.tokens": tokens})
    return header.with_value("tokenizer.ggml.token_type", types)


class Player:
    def __init__(self, plan, vocabulary, write_reply, log):
        self._plan, self._vocabulary, self._write_reply = plan, vocabulary, write_reply
        self._log = log
        self._open = {}  # by request: its prompt, its reply, and what to log

    def begin(self, job):
        pieces = (self._vocabulary.piece(token, shows_control=True) for token in job.prompt)
        prompt = b"".join(pieces).decode(errors="replace")
        cued = [step for step in self._plan["steps"] if step["cue"] in prompt]
        step = cued[-1] if cued and job.grammar else self._plan["aside"]
        parts = "This comes next.", step["text"], step["tool"], step["arguments"]
        reply = self._vocabulary.tokenize(self._write_reply(prompt, *parts), parse_control=True)
        entry = {"cue": step["cue"], "prompt": prompt, "tokens": len(job.prompt)}
        self._open[job.id] = job.prompt, reply, entry
        time.sleep(step["stall"])

    def end(self, request_id, cached):
        _, _, entry = self._open.pop(request_id)
        with self._log.open("a") as log:
            print(json.dumps(entry | {"cached": cached}), file=log)

    def script(self, context):
        for prompt, reply, _ in self._open.values():
            written = len(context) - len(prompt)
            if 0 <= written < len(reply) and context[: len(prompt)] == prompt:
                return sure_of(reply[written], self._vocabulary.size)
        return sure_of(self._vocabulary.eos, self._vocabulary.size)


def follow_requests(player):
    """Tells the player of each request's start and end, which a model cannot see."""
    admit, take_events = Engine.admit, Engine.take_events

    def admit_and_tell(engine, job):
        player.begin(job)
        admit(engine, job)

    def take_and_tell(engine):
        events = take_events(engine)
        for request_id, event in events:
            if isinstance(event, Finished):
                player.end(request_id, event.timings.cached)
        return events

    Engine.admit, Engine.take_events = admit_and_tell, take_and_tell


def main(redis_url, plan_path, log_path):
    plan = json.loads(Path(plan_path).read_text())
    template, tags, kind, write_reply = FORMATS[plan["format"]]
    header = with_tags(GgufHeader.read(MODELS / "ggml-vocab-qwen35.gguf"), tags.split(), kind)
    vocabulary, cells = Vocabulary(header), plan["context"]
    player = Player(plan, vocabulary, write_reply, Path(log_path))
    follow_requests(player)
    model = ScriptedModel(player.script, size=vocabulary.size, cells=cells, cost=flat_cost)
    caching = Caching(is_on=True, host_bytes=2**24)
    parts = engine_parts(model, vocabulary=load_worker_vocabulary(header), caching=caching)
    card = ModelCard.of("local", header, cells, (MODELS / "templates" / template).read_text())
    run_worker(parts, card, connect(redis_url), Timeouts(lease=30.0, stall=900.0, drain=0.0))


if __name__ == "__main__":
    main(*sys.argv[1:])
