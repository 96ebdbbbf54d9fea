"""What a job needs of a worker besides plain generation. A worker claims only what it can do."""

from collections.abc import Callable

from common.protocol.card import EMBEDDING, RERANK, VISION, ModelCard
from common.protocol.messages import Job
from common.protocol.samplers import active_samplers, needs_chain

# Each capability, and whether a job needs it. A name is part of Redis keys: it has only letters,
# digits and underscores, and never changes.
CAPABILITIES: dict[str, Callable[[Job], bool]] = {
    "grammar": lambda job: bool(job.grammar),
    "logprobs": lambda job: job.logprobs is not None,
    "least_indent": lambda job: job.least_indent != 0,
    "tags": lambda job: bool(job.tags),
    "dry": lambda job: "dry" in active_samplers(job.sampling),
    "sampler_chain": lambda job: needs_chain(job.sampling),
    "post_sampling_probs": lambda job: job.post_sampling_probs,
    "prompt_logprobs": lambda job: job.scores_prompt,
    "content_stops": lambda job: bool(job.stop and job.sections),
    "reasoning_budget": lambda job: job.reasoning_budget is not None,
    "images": lambda job: bool(job.images),
    "embeddings": lambda job: bool(job.input_lengths),
}
# The capabilities that a worker has only if its model has one of these abilities.
_ABILITY_FOR = {"images": {VISION}, "embeddings": {EMBEDDING, RERANK}}
# What a worker that publishes no capabilities can do. Never add to these.
_BASELINE = frozenset({"grammar", "logprobs", "least_indent"})


def offered_with(card: ModelCard) -> set[str]:
    """Returns the capabilities of a worker that serves this card."""
    lacking = {name for name, any_of in _ABILITY_FOR.items() if any_of.isdisjoint(card.abilities)}
    return CAPABILITIES.keys() - lacking


def needs_of(job: Job) -> set[str]:
    return {name for name, is_needed_by in CAPABILITIES.items() if is_needed_by(job)}


def queue_for(job: Job, model_queue: str) -> str:
    """Names the queue in which a job waits: MODEL, or MODEL+NEED+... for needs beyond baseline."""
    return "+".join([model_queue, *sorted(needs_of(job) - _BASELINE)])
