"""The routes that embed and rerank. Each of a request's jobs sends its vectors as it ends."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from common.errors import RequestError
from common.protocol.card import EmbeddingCard
from gateway.dialects.embeddings import replies
from gateway.dialects.embeddings.requests import (
    EmbeddingBody,
    RerankBody,
    parse_embedding,
    parse_rerank,
)
from gateway.generation.reply import Reply, View
from gateway.generation.service import Service
from gateway.request import GenerationRequest, Inputs
from gateway.web.body import read_json_object
from gateway.web.http import JsonResponse, Respond, WhileConnected
from gateway.web.openapi import post

_VIEW = View(form="vectors")  # which no formatter can resume


class EmbeddingRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        rerank_paths = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking")
        self.routes = [
            post("/v1/embeddings", self._openai_embeddings, EmbeddingBody),
            post("/embeddings", self._llama_embeddings, EmbeddingBody),
            post("/embedding", self._llama_embeddings, EmbeddingBody),
            *(post(path, self._rerank, RerankBody) for path in rerank_paths),
        ]

    async def _openai_embeddings(self, request: Request) -> Response:
        """OpenAI's embeddings"""
        return await self._embed(request, is_openai=True)

    async def _llama_embeddings(self, request: Request) -> Response:
        """llama-server's embeddings, which without pooling are one for each token"""
        return await self._embed(request, is_openai=False)

    async def _embed(self, request: Request, *, is_openai: bool) -> Response:
        options, generation = parse_embedding(await read_json_object(request), is_openai=is_openai)
        is_openai &= options.input is not None
        write = partial(replies.openai_entry, encoding=options.encoding_format)

        async def answer(reply: Reply) -> Any:
            entries = {}
            async for first_index, outputs in _outputs(reply, generation):
                for entry in replies.embedding_entries(outputs, first_index, options, _card(reply)):
                    entries[entry["index"]] = (write if is_openai else replies.llama_entry)(entry)
            data = [entries[index] for index in range(len(entries))]
            return {**replies.envelope(reply), "data": data} if is_openai else data

        return self._serve(request, generation, answer)

    async def _rerank(self, request: Request) -> Response:
        """Scores documents for a query, the best first"""
        options, generation, texts = parse_rerank(await read_json_object(request))

        async def answer(reply: Reply) -> Any:
            scores = np.empty(len(texts), np.float32)
            async for first_index, outputs in _outputs(reply, generation):
                scores[first_index:][: len(outputs)] = np.ravel(outputs)
            return replies.ranking(scores, texts, options, _card(reply), reply)

        return self._serve(request, generation, answer)

    def _serve(
        self,
        request: Request,
        generation: GenerationRequest,
        answer: Callable[[Reply], Awaitable[Any]],
    ) -> Response:
        async def handle(respond: Respond) -> None:
            service, reply = self._service, None
            try:
                async with service.submitter.submit(generation, _VIEW, request.user) as reply:
                    body = await answer(reply)
                    await respond(JsonResponse(body, headers={"X-Request-Id": reply.id}))
            finally:
                if reply:
                    await service.records.discard_vectors(reply)

        return WhileConnected(handle)


def _card(reply: Reply) -> EmbeddingCard:
    assert reply.card is not None
    assert reply.card.embedding is not None
    return reply.card.embedding


async def _outputs(
    reply: Reply, generation: GenerationRequest
) -> AsyncIterator[tuple[int, list[replies.Rows]]]:
    """Yields for each job, as it ends, the index of its first input and each input's rows."""
    async for step in reply.steps():
        if not (step.choice.ending and (data := step.choice.ending.vectors)):
            continue
        card, inputs = _card(reply), generation.prompts[step.choice.index]
        assert isinstance(inputs, Inputs)
        rows = np.frombuffer(data, "<f4").reshape(-1, card.size)
        if card.pooling == "none":
            *starts, _ = accumulate(reply.jobs[step.choice.index].input_lengths)
            yield inputs.first_index, np.split(rows, starts)
        else:
            yield inputs.first_index, list(rows[:, None])
    if reply.outcome != "stop":
        message = "The request was stopped before all of its inputs were done."
        raise RequestError(message, status=409, code="request_stopped", request_id=reply.id)
