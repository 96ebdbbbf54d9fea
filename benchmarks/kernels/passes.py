"""Times whole passes of a model, with logits for every token, after contexts of several lengths."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.kernels.graph import own_kernels
from worker.backend.llama.model import LlamaModel
from worker.backend.protocol import Span
from worker.config import ModelConfig

_PROMPT_TOKENS = 256


def run(
    config: ModelConfig,
    choices: Sequence[str | None],
    tokens: Sequence[int],
    contexts: Sequence[int],
    rounds: int,
) -> None:
    """Each choice is an instruction set, or None for llama.cpp's kernels."""
    config = replace(config, sequences=len(contexts), max_outputs=max(tokens))
    models = dict(zip(choices, _models_after(contexts, config, choices), strict=True))
    seconds = defaultdict[tuple[str | None, int, int], list[float]](list)
    for _ in range(rounds):
        for sequence, context in enumerate(contexts):
            for count, outputs in (*((count, count) for count in tokens), (_PROMPT_TOKENS, 0)):
                for choice, model in models.items():
                    if outputs or len(seconds[choice, context, 0]) < (3 if choice else 1):
                        own_kernels().use(choice)
                        start = time.perf_counter()
                        model.decode([Span(sequence, context, range(count), outputs)])
                        seconds[choice, context, outputs].append(time.perf_counter() - start)
                        model.memory.truncate(sequence, context)

    print(f"{'median ms':13} cells", *(f"{count:7}" for count in tokens), " prefill tokens/s")
    for choice in choices:
        for context in contexts:
            *each, prompt = (statistics.median(seconds[choice, context, n]) for n in (*tokens, 0))
            times = (f"{1000 * value:7.1f}" for value in each)
            name = choice or "llama.cpp"
            print(f"{name:12} {context:6}", *times, f"{_PROMPT_TOKENS / prompt:17.0f}")


def _models_after(
    contexts: Sequence[int], config: ModelConfig, choices: Sequence[str | None]
) -> list[LlamaModel]:
    """A model for each choice, with a sequence for each context. Only the first prefills."""
    models = []
    for choice in choices:
        own_kernels().use(choice)
        models.append(LlamaModel(config))
    first, *others = models
    own_kernels().use(choices[0])
    for sequence, context in enumerate(contexts):
        for start in range(0, context, first.max_batch_size):
            chunk = range(start, min(start + first.max_batch_size, context))
            first.decode([Span(sequence, start, chunk, 0)])
        for other in others:
            other.memory.restore(sequence, first.memory.save(sequence))
    return models
