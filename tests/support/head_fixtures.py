"""llama-server's drafts and replies on the files of `heads.py`, and the script that records them.

    python -m tests.support.head_fixtures LLAMA_SERVER [NAME...]

A random model's logits sometimes nearly tie, and rounding then decides. So a prompt is kept only if
a BF16 cache changes nothing, and the tests use an F32 cache, with which CPUs hardly differ.
"""

import json
import random
import re
import socket
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import httpx2

from tests.support.heads import BOS, PAIRS, WORDS, write_pair
from tests.support.processes import Process

DRAFT_LENGTH, REPLY_LENGTH = 3, 24
MIN_CONFIDENCE = 0.4  # where the drafts of "dspark-confident" are cut
_PATH = Path(__file__).with_suffix(".json")
_PROMPT_LENGTHS = 3, 18, 37, 70  # some are longer than a window, and than a batch
_TRIES = 64
_COARSER = [(flag, "bf16", f"{flag}d", "bf16") for flag in ("-ctk", "-ctv")]
_LETTERS = dict(zip(WORDS, "abcd", strict=True))


class Recording(NamedTuple):
    prompt: list[int]
    reply: list[int]
    drafts: dict[int, list[int]]  # by the position of their first token


def load(name):
    def tokens(letters):
        return [WORDS["abcd".index(letter)] for letter in letters]

    return [
        Recording(
            _prompt(each["seed"], length),
            tokens(each["reply"]),
            {int(at): tokens(draft) for at, draft in re.findall(r"(\d+):(\w+)", each["drafts"])},
        )
        for each, length in zip(json.loads(_PATH.read_text())[name], _PROMPT_LENGTHS, strict=True)
    ]


def _prompt(seed, length):
    source = random.Random(seed)  # only `random()` is the same in every version of Python
    return [BOS, *(WORDS.stop - 1 - int(source.random() * 200) for _ in range(length - 1))]


class _LlamaServer(Process):
    def __init__(self, program, pair, flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}/completion"
        super().__init__(
            *("-m", pair.target, *(("-md", pair.head) if pair.head else ())),
            *("--spec-type", pair.spec_type, "--spec-draft-n-max", DRAFT_LENGTH, *flags),
            *("-np", _TRIES, "-c", 256 * _TRIES, "-t", 1, "--fit", "off", "--cache-ram", 0),
            # A checkpoint splits the prompt, and llama-server then gives the EAGLE-3 cell at the
            # split the state of the prompt's last token. Its drafts would depend on the split.
            *("--ctx-checkpoints", 0),
            *("--port", port, "--no-warmup", "--verbose"),
            program=[program],
            variables={"LLAMA_BATCH_DEBUG": "2"},  # logs every batch's tokens
        )

    @property
    def output(self):
        return self._log.read_text("latin-1")  # it logs the bytes of tokens

    def complete(self, seed, length):
        """Each prompt has a new slot, since an MTP head starts from its slot's last state."""
        self.wait_for_line("listening on")
        start = len(self.output)
        body = {"prompt": _prompt(seed, length), "n_predict": REPLY_LENGTH, "temperature": 0}
        body |= {"id_slot": seed, "cache_prompt": False, "return_tokens": True}
        reply = httpx2.post(self._url, json=body, timeout=60).raise_for_status().json()["tokens"]
        self.wait_for_line(rf"id +{seed} .* stop processing")
        drafts = []
        for after in self.output[start:].split("generate_draft: ")[1:]:
            count = int(re.search(r"#draft=(\d+)", after)[1])
            rows = re.findall(r"id = +(\d+) \(.*\), pos = +(\d+)", after)[1 : count + 1]
            drafts.append(f"{rows[0][1]}:{_spell(int(token) for token, _ in rows)}")
        return {"seed": seed, "reply": _spell(reply), "drafts": " ".join(drafts)}


def _spell(tokens):
    return "".join(_LETTERS[token] for token in tokens)


def _is_varied(result):
    drafts = set(re.findall("[a-d]+", result["drafts"]))
    return len(drafts) > 4 and not re.search(r"(.)\1{10}", result["reply"])


def _record(program, pair, min_confidence):
    with ExitStack() as stack:
        first, *coarser = (
            stack.enter_context(closing(_LlamaServer(program, pair, flags)))
            for flags in [("--spec-draft-p-min", min_confidence, *kv) for kv in [(), *_COARSER]]
        )
        seeds = iter(range(_TRIES))
        for length in _PROMPT_LENGTHS:
            for seed in seeds:
                result = first.complete(seed, length)
                others = (each.complete(seed, length) for each in coarser)
                if _is_varied(result) and all(other == result for other in others):
                    yield result
                    break
            else:
                sys.exit(f"too few of {_TRIES} prompts are free of near ties for {pair.target}")


def main(program, *names):
    recordings = json.loads(_PATH.read_text()) if _PATH.exists() else {}
    for name in names or [*PAIRS, "dspark-confident"]:
        with tempfile.TemporaryDirectory() as folder:
            pair = write_pair(Path(folder), name.removesuffix("-confident"))
            min_confidence = MIN_CONFIDENCE if name.endswith("-confident") else 0
            recordings[name] = list(_record(program, pair, min_confidence))
        _PATH.write_text(json.dumps(recordings, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
