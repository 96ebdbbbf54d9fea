"""Applies a model's template and tokenizer, and turns a request into one job for each choice."""

import dataclasses
from asyncio import Semaphore
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from common.protocol.messages import Job
from gateway.auth.keys import Caller
from gateway.config import GatewayConfig
from gateway.generation.admission import Admission
from gateway.generation.catalog import Catalog, ServedModel
from gateway.output.syntax import Syntax
from gateway.prompt.pool import CHILDREN, EncoderPool
from gateway.prompt.tasks import Prepare, Render, Result, Task
from gateway.request import ChatPrompt, GenerationRequest


@dataclasses.dataclass
class Preprocessor:
    _config: GatewayConfig
    _admission: Admission
    _catalog: Catalog
    _encoders: EncoderPool

    def __post_init__(self) -> None:
        # Each key has only as many tasks under way as there are children, so keys take turns.
        self._permits = defaultdict[str | None, Semaphore](lambda: Semaphore(CHILDREN))

    async def run(self, model: str | None, task: Task, caller: Caller) -> Result:
        """Runs a task that generates nothing, as for /tokenize."""
        with self._admission.enter(caller):
            return await self._run(await self._catalog.require(model), task, caller)

    async def count_tokens(self, request: GenerationRequest, caller: Caller) -> int:
        return len((await self.run(request.model, Prepare(request.prompts[0]), caller)).tokens)

    async def make_jobs(
        self, request: GenerationRequest, ids: Sequence[str], caller: Caller, served: ServedModel
    ) -> tuple[list[Job], Syntax | None]:
        """Returns the jobs, by prompt and then by choice, and how to parse their output."""
        longest = request.max_tokens or self._config.max_tokens
        request = dataclasses.replace(request, max_tokens=longest)
        # Only a chat has a grammar that depends on its prompt, and a request has only one chat.
        task = Prepare(request.prompts[0], request.format, request.keeps_reasoning)
        first = await self._run(served, task, caller)
        others = [await self._run(served, Prepare(each), caller) for each in request.prompts[1:]]
        prediction = request.prediction
        predicted = (await self._run(served, prediction, caller)).tokens if prediction else []

        syntax = None if first.syntax == Syntax() else first.syntax
        scope = "" if self._config.access.shares_cache else caller.scope or ""
        jobs: list[Job] = []
        for prompt in (first, *others):
            defaults, family = self._config.sampling_defaults, ids[len(jobs) :][: request.n]
            job = replace(
                request.to_job(prompt.tokens, served.card, defaults, predicted, first.grammar),
                cache_scope=scope if request.cache_prompt else None,
                family=family[0] if request.n > 1 else None,
                shows_tags=bool(syntax or first.grammar),
            )
            for seed, job_id in enumerate(family, job.sampling.seed):
                sampling = replace(job.sampling, seed=seed % 2**63)
                jobs.append(replace(job, id=job_id, sampling=sampling))
        return jobs, syntax

    async def _run(self, served: ServedModel, task: Task, caller: Caller) -> Result:
        if isinstance(task, Prepare | Render) and isinstance(task.prompt, ChatPrompt):
            variables = self._config.template_variables | task.prompt.variables
            task = replace(task, prompt=replace(task.prompt, variables=variables))
        async with self._permits[caller.scope]:
            return await self._encoders.run(*served, task)
