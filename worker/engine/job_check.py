"""Refuses a job that the worker cannot run.

A gateway checks all of this first. But one bad job must not fail the others in its batch.
"""

from itertools import chain

from common.protocol.messages import Failed, Job
from worker.backend.protocol import Model
from worker.slots.slot import WorkerVocabulary


def refusal_of(job: Job, model: Model, vocabulary: WorkerVocabulary) -> Failed | None:
    # A prompt with images is measured later, once their tokens are known.
    if len(job.prompt) >= model.cells and not job.images:
        return overflow(len(job.prompt), model.cells)
    if not job.prompt or job.max_tokens < 1 or "" in job.stop:
        return Failed("worker_error", "The job has an empty prompt, reply or stop string.")
    if job.grammar is not None and not (vocabulary.grammars and job.shows_tags):
        return Failed("worker_error", "The job has a grammar that this worker cannot follow.")
    places = [0, *(image.at for image in job.images), len(job.prompt) - 1]
    if job.images and (job.scores_prompt or places != sorted(places)):
        return Failed("worker_error", "The job scores images, or has one out of place.")
    if not _has_sound_sections(job):
        return Failed("worker_error", "The job has sections or a budget that cannot be followed.")
    ids = [*job.prompt, *job.written, *job.prediction]
    ids += chain(*job.reasoning_budget.endings) if job.reasoning_budget else ()
    ids += [*job.sampling.logit_bias, *job.sampling.banned]
    if min(ids) < 0 or max(ids) >= model.vocabulary_size:
        return Failed("worker_error", "The job has a token id outside the vocabulary.")
    return None


def overflow(tokens: int, limit: int) -> Failed:
    counts = f"{tokens} tokens, but the worker's context holds {limit}"
    return Failed("context_length_exceeded", f"The prompt has {counts}, reply included.")


def _has_sound_sections(job: Job) -> bool:
    """Whether all markers lead somewhere. A gap may only fall through to a later section, so that
    scanning always ends."""
    count, budget = len(job.sections), job.reasoning_budget
    if budget and not (count and budget.endings):
        return False
    return all(
        all(marker and 0 <= target < count for marker, target in section.exits.items())
        and (section.otherwise is None or index < section.otherwise < count)
        for index, section in enumerate(job.sections)
    )
