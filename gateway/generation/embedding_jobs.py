"""Turns a request to embed or to rerank into jobs, each with some of its inputs."""

from collections.abc import Awaitable, Callable, Sequence

from common.errors import RequestError
from common.protocol.card import EmbeddingCard
from common.protocol.messages import Job
from gateway.prompt.tasks import Result
from gateway.request import GenerationRequest, Inputs

_MAX_NUMBERS = 2**24  # in one reply, which is 64 MiB of Redis and four times that as JSON


async def embedding_jobs(
    request: GenerationRequest,
    ids: Sequence[str],
    card: EmbeddingCard,
    tokenize: Callable[[Inputs], Awaitable[Result]],
) -> list[Job]:
    jobs, rows = [], 0
    for job_id, inputs in zip(ids, request.prompts, strict=True):
        assert isinstance(inputs, Inputs)
        _check_options(inputs, card)
        # One job at a time, so that other requests get their turns at the tokenizer.
        result = await tokenize(inputs)
        rows += len(result.tokens if card.pooling == "none" else result.input_lengths)
        if rows * card.size > _MAX_NUMBERS:
            message = f"The reply would have over {_MAX_NUMBERS} numbers: send fewer inputs."
            raise RequestError(message, param=inputs.param, status=413, code="request_too_large")
        job = Job(
            id=job_id,
            prompt=result.tokens,
            max_tokens=0,
            cache_scope=None,
            is_background=request.priority == "background",
            input_lengths=result.input_lengths,
            query_length=result.query_length,
        )
        jobs.append(job)
    return jobs


def _check_options(inputs: Inputs, card: EmbeddingCard) -> None:
    if inputs.needs_pooling and card.pooling == "none":
        message = "With --pooling none there is a vector for each token: use /embeddings, not /v1."
        raise RequestError(message, param=inputs.param, code="unsupported")
    if (inputs.dimensions or 0) > card.size:
        message = f"`dimensions` is {inputs.dimensions}, but the model has only {card.size}."
        raise RequestError(message, param="dimensions")
