"""Formats replies as llama-server's /completion does."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem

from common.errors import RequestError
from gateway.dialects import overflow, shared_json
from gateway.dialects.fields import Json
from gateway.dialects.shared_json import logprob_entry, timings
from gateway.generation.reply import Choice, Reply, Step
from gateway.generation.streams import Chunk, Formatter


def error_body(error: RequestError) -> Json:
    body = shared_json.error_body(error, overflow.LLAMA)
    if sizes := overflow.counts(error):
        kind = "exceed_context_size_error"
        body["error"] |= {"type": kind, "n_prompt_tokens": sizes[0], "n_ctx": sizes[1]}
    return body


async def whole_reply(reply: Reply) -> Json | list[Json]:
    by_choice = await reply.gather()
    results = [_final(reply, choice, by_choice[choice.index]) for choice in reply.choices]
    return results if results[1:] else results[0]


async def chunks(reply: Reply) -> AsyncIterator[Chunk]:
    async for step in reply.steps():
        if step.is_last:
            yield step.choice.index, _final(reply, step.choice, [])
        elif progress := step.tokens.progress:
            yield (
                step.choice.index,
                _partial(reply, step.choice, []) | {"prompt_progress": progress},
            )
        elif not reply.view.is_silent:
            yield step.choice.index, _partial(reply, step.choice, [step])


FORMATTERS = {"llama": Formatter(whole_reply, chunks, error_body)}


def _partial(reply: Reply, choice: Choice, steps: Sequence[Step]) -> Json:
    view = reply.view
    added = [] if view.is_silent else [step.tokens for step in steps]
    result = {
        "index": choice.index,
        "content": "".join(each.text for each in added),
        "tokens": [token for each in added for token in each.ids] if view.has_token_ids else [],
        "id_slot": -1,
        "stop": False,
        "tokens_predicted": 0 if view.is_silent else choice.completion_tokens,
        "tokens_evaluated": choice.prompt_tokens,
    }
    if logprobs := [logprob for each in added for logprob in each.logprobs or ()]:
        result["completion_probabilities"] = [
            logprob_entry(each, with_id=True, as_prob=view.has_probs) for each in logprobs
        ]
    return result


def _final(reply: Reply, choice: Choice, steps: Sequence[Step]) -> Json:
    kinds = {"stop": "word" if choice.stop_string else "eos", "length": "limit"}
    stop_type = kinds.get(choice.finish_reason or "", choice.finish_reason)
    result = _partial(reply, choice, steps) | {
        "stop": True,
        "model": reply.model,
        "generation_settings": reply.echo,
        "has_new_line": choice.has_new_line,
        "truncated": False,
        "stop_type": stop_type,
        "stopping_word": choice.stop_string or "",
        # Older clients read these three.
        **{f"stopped_{kind}": stop_type == kind for kind in ("eos", "word", "limit")},
        "tokens_cached": choice.timings.cached,
        "timings": timings(choice),
    }
    return _picked(result, reply.view.fields) if reply.view.fields else result


def _picked(result: Json, paths: list[str]) -> Json:
    picked = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            picked[path] = reduce(getitem, path.split("/"), result)
    return picked
