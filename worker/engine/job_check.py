"""Refuses a job that the worker cannot run.

A gateway checks all of this first. But one bad job must not fail the others in its batch.
"""

from common.protocol.messages import Failed, Job
from worker.backend.protocol import Model
from worker.slots.slot import WorkerVocabulary


def refusal_of(job: Job, model: Model, vocabulary: WorkerVocabulary) -> Failed | None:
    if len(job.prompt) >= model.cells:
        counts = f"{len(job.prompt)} tokens, but the worker's context holds {model.cells}"
        return Failed("context_length_exceeded", f"The prompt has {counts}, reply included.")
    if not job.prompt or job.max_tokens < 1 or "" in job.stop:
        return Failed("worker_error", "The job has an empty prompt, reply or stop string.")
    if job.grammar is not None and not (vocabulary.grammars and job.shows_tags):
        return Failed("worker_error", "The job has a grammar that this worker cannot follow.")
    ids = [*job.prompt, *job.written, *job.prediction]
    ids += [*job.sampling.logit_bias, *job.sampling.banned]
    if min(ids) < 0 or max(ids) >= model.vocabulary_size:
        return Failed("worker_error", "The job has a token id outside the vocabulary.")
    return None
