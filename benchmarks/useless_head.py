"""What a useless head costs under `auto`: a real model, with a head of random weights.

Each mode has an engine of its own, and they take turns at the same prompts, so all meet the same
load. The planner's first trial of the head is included. Where in memory a copy of the weights lands
changes its speed by a few percent, so the race is repeated with several loads, in turning order.

python -m benchmarks.useless_head MODEL.gguf
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import gguf
import numpy as np

from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from common.protocol.messages import Job, Sampling
from worker.config import Caching, Drafting, HeadConfig, ModelConfig, WorkerConfig
from worker.engine.assembly import build_engine
from worker.engine.engine import Engine
from worker.main import tune_interpreter
from worker.startup import load

_TOPICS = (
    "tides",
    "bread",
    "chess",
    "volcanoes",
    "jazz",
    "bridges",
    "bees",
    "maps",
    "sleep",
    "glass",
)
_REPLY_TOKENS = 96


def write_head(path: Path, target: GgufHeader, tokens: int) -> None:
    """Writes an EAGLE-3 head with a layer like the target's, whose embeddings it borrows."""
    names = "embedding_length", "feed_forward_length", "attention.head_count", "block_count"
    width, inner, heads, layers = (target.parameter(name, 0) for name in names)
    writer = gguf.GGUFWriter(path, "eagle3")
    for name, value in zip(names, (width, inner, heads, 1), strict=True):
        writer.add_uint32(f"eagle3.{name}", value)
    writer.add_uint32("eagle3.target_hidden_size", width)
    writer.add_array("eagle3.target_layers", [2, layers // 2, layers - 3])
    writer.add_context_length(8192)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(tokens)
    shapes = {"fc": (width, 3 * width), "blk.0.attn_output": (width, width)}
    shapes |= {f"blk.0.attn_{part}": (width, 2 * width) for part in "qkv"}
    shapes |= {f"blk.0.ffn_{part}": (inner, width) for part in ("gate", "up")}
    shapes["blk.0.ffn_down"] = width, inner
    q8_0, random = gguf.GGMLQuantizationType.Q8_0, np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) / shape[1] ** 0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, q8_0), raw_dtype=q8_0)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.attn_norm_2", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def engines(path: Path, head: Path, threads: int, clients: int, first: int) -> dict[str, Engine]:
    """Loads an engine for each mode, starting with the mode of index `first`."""
    model = ModelConfig(
        path=path,
        cells=4096,
        sequences=clients,
        max_outputs=128,
        batch_size=512,
        micro_batch_size=512,
        threads=threads,
        flash_attention="auto",
        key_type="f16",
        value_type="f16",
        gpu_layers=-1,
        devices=None,
        tensor_split=None,
    )
    off = WorkerConfig(
        model_name=path.stem,
        target=model,
        draft=None,
        drafting=None,
        caching=Caching(),
        costs_folder=head.parent,
    )
    auto = replace(off, drafting=Drafting(max_length=16))
    headed = replace(auto, head=HeadConfig(kind="eagle3", model=replace(model, path=head)))
    configs = {"off": off, "auto": auto, "auto with the head": headed}
    order = islice(cycle(configs), first, first + len(configs))
    loaded = {name: build_engine(load(configs[name])[0]) for name in order}
    return {name: loaded[name] for name in configs}


def prompts(vocabulary: Vocabulary) -> Iterator[list[int]]:
    for task in ("Explain {} to a child.", "Write a short story about {}.", "List facts on {}."):
        for topic in _TOPICS:
            chat = f"<|im_start|>user\n{task.format(topic)}<|im_end|>\n<|im_start|>assistant\n"
            yield vocabulary.tokenize(chat, parse_control=True)


def run(engine: Engine, batch: list[list[int]], seed: int) -> float:
    """Returns the seconds taken. Sampling keeps a small model from repeating itself."""
    start = time.perf_counter()
    for number, prompt in enumerate(batch):
        sampling = Sampling(temperature=0.8, top_k=40, seed=seed)
        engine.admit(
            Job(
                id=str(number),
                prompt=prompt,
                max_tokens=_REPLY_TOKENS,
                ignore_eos=True,
                sampling=sampling,
            )
        )
    while not engine.is_idle:
        engine.step()
        engine.take_events()
    return time.perf_counter() - start


def race(model: Path, threads: int, clients: int, rounds: int, first: int) -> dict[str, float]:
    """Loads the engines, and returns each mode's seconds."""
    header = GgufHeader.read(model)
    vocabulary = Vocabulary(header)
    with tempfile.TemporaryDirectory() as folder:
        write_head(head := Path(folder) / "head.gguf", header, vocabulary.size)
        modes = engines(model, head, threads, clients, first)
    if "paceline_spec_decode_head_active 1.0" not in modes["auto with the head"].metrics.text():
        raise RuntimeError("the head did not load")
    tune_interpreter()
    source, totals = cycle(prompts(vocabulary)), dict.fromkeys(modes, 0.0)
    for done in range(rounds):
        batch = list(islice(source, clients))
        for name in islice(cycle(modes), done, done + len(modes)):
            totals[name] += run(modes[name], batch, done)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF of the Llama architecture")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21, help="for each load")
    parser.add_argument("--loads", type=int, default=6)
    given = parser.parse_args()
    races = []
    for first in range(given.loads):
        with ProcessPoolExecutor(1) as pool:
            settings = given.model, given.threads, given.clients, given.rounds
            races.append(pool.submit(race, *settings, first).result())
    for name in list(races[0])[1:]:
        ratios = [each[name] / each["off"] for each in races]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{name}: {np.mean(ratios):.3f} of the time of off ({spread})")


if __name__ == "__main__":
    main()
