"""Applies a model's template and tokenizer, and turns a request into one job for each choice."""

import dataclasses
import hashlib
from asyncio import Semaphore
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from common.protocol.card import COMPLETION, VISION
from common.protocol.images import Image
from common.protocol.messages import Job, Sampling
from common.protocol.samplers import active_samplers
from gateway.auth.keys import Caller
from gateway.config import GatewayConfig
from gateway.generation.admission import Admission
from gateway.generation.catalog import Catalog, ServedModel
from gateway.generation.embedding_jobs import embedding_jobs
from gateway.generation.image_decoder import ImageDecoder
from gateway.output.sections import sections_of
from gateway.output.syntax import Syntax
from gateway.prompt.pool import CHILDREN, EncoderPool
from gateway.prompt.tasks import Prepare, Render, Result, Task, Tokenize, TokenizeSampling
from gateway.request import (
    ChatPrompt,
    GenerationRequest,
    MixedPrompt,
    Prompt,
    RawPrompt,
    check_ability,
    images_of,
)


@dataclasses.dataclass
class Preprocessor:
    _config: GatewayConfig
    _admission: Admission
    _catalog: Catalog
    _encoders: EncoderPool
    _images: ImageDecoder

    def __post_init__(self) -> None:
        # Each key has only as many tasks under way as there are children, so keys take turns.
        self._permits = defaultdict[str | None, Semaphore](lambda: Semaphore(CHILDREN))

    async def run(self, model: str | None, task: Task, caller: Caller) -> Result:
        """Runs a task that generates nothing, as for /tokenize."""
        need = ""
        if isinstance(task, Prepare | Render):
            need = VISION if images_of(task.prompt) else COMPLETION
        with self._admission.enter(caller):
            name, served = await self._catalog.find(model, need)
            if served is None:
                with self._admission.set_aside(caller, 1, name):
                    served = await self._catalog.require(model, need)
            return await self._run(served, task, caller)

    async def make_jobs(
        self, request: GenerationRequest, ids: Sequence[str], caller: Caller, served: ServedModel
    ) -> tuple[list[Job], Syntax | None]:
        """Returns the jobs, by prompt and then by choice, and how to parse their output."""
        check_ability(served.card.name, served.card.abilities, request.ability)
        if embedding := served.card.embedding:
            tokenize = partial(self._run, served, caller=caller)
            return await embedding_jobs(request, ids, embedding, tokenize), None
        self._images.check_count(request.prompts)
        longest = request.max_tokens or self._config.max_tokens
        request = dataclasses.replace(request, max_tokens=longest)
        # Only a chat has a grammar that depends on its prompt, and a request has only one chat.
        first = await self._run(served, self._preparation(request), caller)
        others = [await self._run(served, Prepare(each), caller) for each in request.prompts[1:]]
        prediction = request.prediction
        predicted = (await self._run(served, prediction, caller)).tokens if prediction else []

        syntax = None if first.syntax == Syntax() else first.syntax
        own_scope = _salted(caller.scope or "", request.cache_salt)
        scope = _salted("", request.cache_salt) if self._config.access.shares_cache else own_scope
        jobs: list[Job] = []
        sampling = None  # the same for all prompts, but for a random seed
        for prompt in (first, *others):
            defaults, family = self._config.sampling_defaults, ids[len(jobs) :][: request.n]
            job = replace(
                request.to_job(prompt.tokens, served.card, defaults, predicted, first.grammar),
                cache_scope=scope if request.cache_prompt else None,
                reply_scope=None if own_scope == scope else own_scope,
                family=family[0] if request.n > 1 else None,
                shows_tags=bool(syntax or first.grammar),
                tags=first.tags,
                images=prompt.images,
            )
            job = _with_sections(job, first)
            sampling = sampling or await self._with_texts(job.sampling, request, served, caller)
            for seed, job_id in enumerate(family, job.sampling.seed):
                jobs.append(replace(job, id=job_id, sampling=replace(sampling, seed=seed % 2**63)))
        return jobs, syntax

    async def text_of(self, prompt: Prompt, served: ServedModel, caller: Caller) -> str:
        """Returns a completion's prompt as it was sent, with any token ids spelled out."""
        if isinstance(prompt, RawPrompt):
            return prompt.text
        assert isinstance(prompt, MixedPrompt)
        result = await self._run(served, Tokenize(prompt.parts, with_pieces=True), caller)
        return b"".join(result.pieces).decode(errors="replace")

    def _preparation(self, request: GenerationRequest) -> Prepare:
        prompt, reasoning = request.prompts[0], request.reasoning
        if isinstance(prompt, ChatPrompt):
            reasoning = self._config.reasoning.applied_to(
                reasoning, prompt.variables, is_implied=prompt.implies_thinking
            )
        return Prepare(prompt, request.format, reasoning)

    async def _with_texts(
        self, sampling: Sampling, request: GenerationRequest, served: ServedModel, caller: Caller
    ) -> Sampling:
        """Adds the options that were given as text: biases, and DRY's sequence breakers."""
        given = self._config.dry_breakers if request.dry_breakers is None else request.dry_breakers
        breakers = list(given) if "dry" in active_samplers(sampling) else []
        if not (breakers or request.text_biases):
            return sampling
        task = TokenizeSampling([each.text for each in request.text_biases], breakers)
        found = await self._run(served, task, caller)
        biases, banned = defaultdict(float, sampling.logit_bias), set(sampling.banned)
        for each, tokens in zip(request.text_biases, found.biased, strict=True):
            for token in tokens:
                if each.bias is None:
                    banned.add(token)
                else:
                    biases[token] += each.bias
        return replace(
            sampling, logit_bias=dict(biases), banned=sorted(banned), dry_breakers=found.breakers
        )

    async def _run(self, served: ServedModel, task: Task, caller: Caller) -> Result:
        if isinstance(task, Prepare | Render) and isinstance(task.prompt, ChatPrompt):
            config, prompt = self._config, task.prompt
            own = config.reasoning.variables(prompt.variables, is_implied=prompt.implies_thinking)
            task = replace(task, prompt=replace(prompt, variables=config.template_variables | own))
        images: dict[str, Image] = {}
        if isinstance(task, Prepare | Render):
            without, images = await self._images.take_out(task.prompt, served.card, caller)
            task = replace(task, prompt=without)
        async with self._permits[caller.scope]:
            result = await self._encoders.run(*served, task)
        placed = [replace(images[marker], at=at) for marker, at in result.places.items()]
        return replace(result, images=placed) if placed else result


def _with_sections(job: Job, prepared: Result) -> Job:
    """Adds what stop strings and a reasoning budget need. Other jobs ask nothing of a worker."""
    can_be_spent = prepared.budget and prepared.budget.tokens < job.max_tokens
    budget = prepared.budget if can_be_spent else None
    sections = sections_of(prepared.syntax) if job.stop or budget else []
    return replace(job, sections=sections, reasoning_budget=budget)


def _salted(scope: str, salt: str) -> str:
    return hashlib.sha256(ascii((scope, salt)).encode()).hexdigest()[:32] if salt else scope
