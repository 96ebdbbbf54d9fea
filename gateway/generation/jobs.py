"""Turns a request into its jobs, one for each choice."""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from common.protocol.messages import Job
from gateway.auth.keys import Caller
from gateway.config import GatewayConfig
from gateway.generation.catalog import ServedModel
from gateway.output.syntax import Syntax
from gateway.prompt.pool import EncoderPool
from gateway.prompt.tasks import Answer, Prepare, Render, Task
from gateway.request import ChatPrompt, GenerationRequest


class Jobs(NamedTuple):
    all: list[Job]  # by prompt, and then by choice
    syntax: Syntax | None


class JobMaker:
    def __init__(self, config: GatewayConfig, encoders: EncoderPool) -> None:
        self._config = config
        self._encoders = encoders

    async def ask(self, served: ServedModel, task: Task) -> Answer:
        """Has a child do it, with the gateway's own variables for the template."""
        if isinstance(task, Prepare | Render) and isinstance(task.prompt, ChatPrompt):
            variables = self._config.template_variables | task.prompt.variables
            task = replace(task, prompt=replace(task.prompt, variables=variables))
        return await self._encoders.ask(*served, task)

    async def make(
        self,
        request: GenerationRequest,
        ids: Sequence[str],
        served: ServedModel,
        caller: Caller,
        permit: asyncio.Semaphore,
    ) -> Jobs:
        async def ask(task: Task) -> Answer:
            async with permit:
                return await self.ask(served, task)

        longest = request.max_tokens or self._config.max_tokens
        request = dataclasses.replace(request, max_tokens=longest)
        # Only a chat has a grammar that depends on its prompt, and a request has only one chat.
        first = await ask(Prepare(request.prompts[0], request.format, request.keeps_reasoning))
        prompts = [first.tokens, *[(await ask(Prepare(p))).tokens for p in request.prompts[1:]]]
        predicted = (await ask(request.prediction)).tokens if request.prediction else []

        syntax = None if first.syntax == Syntax() else first.syntax
        scope = "" if self._config.access.shares_cache else caller.scope or ""
        jobs: list[Job] = []
        for tokens in prompts:
            defaults, family = self._config.sampling_defaults, ids[len(jobs) :][: request.n]
            job = replace(
                request.to_job(tokens, served.card, defaults, predicted, first.grammar),
                cache_scope=scope if request.cache_prompt else None,
                family=family[0] if request.n > 1 else None,
                shows_tags=bool(syntax or first.grammar),
            )
            for seed, job_id in enumerate(family, job.sampling.seed):
                sampling = replace(job.sampling, seed=seed % 2**63)
                jobs.append(replace(job, id=job_id, sampling=sampling))
        return Jobs(jobs, syntax)
