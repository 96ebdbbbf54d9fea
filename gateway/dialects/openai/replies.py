"""Formats replies and errors as OpenAI does, with llama-server's `timings`."""

from collections.abc import AsyncIterator, Iterator, Sequence

from common.protocol.messages import Logprob, Tokens
from gateway.dialects.fields import Json
from gateway.dialects.openai.logprobs import characters_of, completion_logprobs, prompt_logprobs
from gateway.dialects.shared_json import error_body, logprob_entry, timings
from gateway.generation.reply import Choice, Reply, Step, View
from gateway.generation.streams import Chunk, Formatter
from gateway.output.parser import Piece

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class _Completion:
    """Writes one choice: whole, or piece by piece."""

    whole_object = chunk_object = "text_completion"

    def __init__(self, reply: Reply, choice: Choice) -> None:
        self._reply, self._choice = reply, choice
        self._offset = 0  # of the next token in the text
        self._scores: list[Logprob] = []  # of the prompt's tokens
        self._has_echoed = False

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def deltas(self, pieces: Sequence[Piece]) -> Iterator[Json]:
        """Yields at least one delta."""
        yield self.whole(pieces)

    def empty_chunk(self, finish_reason: str | None) -> Json:
        (delta,) = self.deltas([])
        return self.choice_json(delta, [], finish_reason)

    def choice_json(
        self, content: Json, steps: Sequence[Tokens], finish_reason: str | None
    ) -> Json:
        view, logprobs = self._reply.view, None
        if view.has_logprobs and steps:
            logprobs = self._logprobs([each for step in steps for each in step.logprobs or ()])
        if view.has_origins and steps:
            origins = (origin for step in steps for origin in step.origins)
            content["origins"] = [
                {"origin": o.exact_origin or o.origin, "text": o.text} for o in origins
            ]
        index = self._choice.index
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def echo(self, tokens: Tokens) -> Json | None:
        """Returns the choice's prompt as a chunk, once: as soon as all of its logprobs are here."""
        view = self._reply.view
        if not view.prompts or self._has_echoed:
            return None
        self._scores += tokens.prompt_logprobs or ()
        is_complete = len(self._scores) == self._choice.prompt_tokens
        if view.has_prompt_logprobs and not (is_complete or self._choice.ending):
            return None
        text = view.prompts[self._choice.index // view.n]
        self._has_echoed, self._offset = True, len(text)
        logprobs = prompt_logprobs(self._scores, text) if is_complete else None
        return self.choice_json({"text": text}, [], None) | {"logprobs": logprobs}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        offset, self._offset = self._offset, self._offset + characters_of(logprobs)
        return completion_logprobs(logprobs, offset)


class _Chat(_Completion):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _calls = 0
    _has_begun = False

    def whole(self, pieces: Sequence[Piece]) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        calls: list[Json] = []
        for kind, text in pieces:
            if kind == "call":
                calls.append(self._call(text))
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += text
            else:
                message[_FIELDS[kind]] = message.get(_FIELDS[kind], "") + text
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def deltas(self, pieces: Sequence[Piece]) -> Iterator[Json]:
        """Yields a delta for each piece, since many clients read only one field or call of each."""
        for delta in map(self._delta, pieces) if pieces else [Json()]:
            if not self._has_begun:
                self._has_begun, content = True, None if "tool_calls" in delta else ""
                delta = {"role": "assistant", "content": content} | delta
            yield {"delta": delta}

    def _delta(self, piece: Piece) -> Json:
        if piece.kind == "call":
            return {"tool_calls": [{"index": self._calls} | self._call(piece.text)]}
        if piece.kind == "arguments":
            call = {"index": self._calls - 1, "function": {"arguments": piece.text}}
            return {"tool_calls": [call]}
        return {_FIELDS[piece.kind]: piece.text}

    def _call(self, name: str) -> Json:
        call_id = self._reply.call_id(self._choice, self._calls)
        self._calls += 1
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        as_prob = self._reply.view.has_probs
        return {"content": [logprob_entry(e, as_prob=as_prob) for e in logprobs], "refusal": None}


async def whole_reply(reply: Reply) -> Json:
    writers = _writers(reply)
    by_choice: list[list[Step]] = [[] for _ in writers]
    echoes: dict[int, Json] = {}
    async for step in reply.steps():
        by_choice[step.choice.index].append(step)
        if echo := writers[step.choice.index].echo(step.tokens):
            echoes[step.choice.index] = echo
    choices = []
    for writer, choice, steps in zip(writers, reply.choices, by_choice, strict=True):
        content = writer.whole([piece for step in steps for piece in step.pieces])
        own = writer.choice_json(content, [step.tokens for step in steps], choice.finish_reason)
        choices.append(_after_echo(echoes[choice.index], own) if echoes else own)
    return _envelope(reply, writers[0].whole_object) | {"choices": choices} | _totals(reply)


def _after_echo(echo: Json, choice: Json) -> Json:
    choice["text"] = echo["text"] + choice["text"]
    for name, values in (echo["logprobs"] or {}).items():
        choice["logprobs"][name] = values + choice["logprobs"][name]
    return choice


async def chunks(reply: Reply) -> AsyncIterator[Chunk]:
    writers, view = _writers(reply), reply.view
    envelope = _envelope(reply, writers[0].chunk_object)
    async for choice, pieces, tokens, is_last in reply.steps():
        writer, steps = writers[choice.index], [tokens]
        if tokens.progress:
            progress = {"choices": [writer.empty_chunk(None)], "prompt_progress": tokens.progress}
            yield choice.index, envelope | progress
        if echo := writer.echo(tokens):
            yield choice.index, envelope | {"choices": [echo]}
        if pieces or tokens.origins or tokens.logprobs:
            for delta in writer.deltas(pieces):
                yield choice.index, envelope | {"choices": [writer.choice_json(delta, steps, None)]}
                steps = []
        if is_last:
            last = envelope | {"choices": [writer.empty_chunk(choice.finish_reason)]}
            yield choice.index, last if view.include_usage else last | {"timings": timings(choice)}
    if view.include_usage:
        yield 0, envelope | {"choices": []} | _totals(reply)
    yield 0, b"[DONE]"


def _blank(request_id: str, model: str, view: View) -> Json:
    kind = _Chat if view.form == "chat" else _Completion
    content: Json = {"delta": {}} if kind is _Chat else {"text": ""}
    envelope = {"id": request_id, "object": kind.chunk_object, "created": view.created}
    return envelope | {"model": model, "choices": [{"index": 0, **content, "finish_reason": None}]}


def _with_llama_fields(body: Json) -> Json:
    """Adds the fields that llama-server's clients expect at /completions."""
    choice = next(iter(body["choices"]), {"text": "", "finish_reason": "stop"})
    return body | {"content": choice["text"], "stop": choice["finish_reason"] is not None}


async def _bare_whole_reply(reply: Reply) -> Json:
    return _with_llama_fields(await whole_reply(reply))


async def _bare_chunks(reply: Reply) -> AsyncIterator[Chunk]:
    async for index, data in chunks(reply):
        yield index, _with_llama_fields(data) if isinstance(data, dict) else data


def _bare_blank(request_id: str, model: str, view: View) -> Json:
    return _with_llama_fields(_blank(request_id, model, view))


_FORMATTER = Formatter(whole_reply, chunks, error_body, blank=_blank)
FORMATTERS = {
    "chat": _FORMATTER,
    "completion": _FORMATTER,
    "bare_completion": Formatter(_bare_whole_reply, _bare_chunks, error_body, blank=_bare_blank),
}


def _writers(reply: Reply) -> list[_Completion]:
    kind = _Chat if reply.view.form == "chat" else _Completion
    return [kind(reply, choice) for choice in reply.choices]


def _envelope(reply: Reply, kind: str) -> Json:
    view = reply.view
    envelope = {"id": reply.id, "object": kind, "created": view.created, "model": reply.model}
    return envelope | {"system_fingerprint": view.fingerprint} if view.fingerprint else envelope


def _totals(reply: Reply) -> Json:
    accepted = sum(choice.timings.prediction_accepted for choice in reply.choices)
    proposed = sum(choice.timings.prediction_proposed for choice in reply.choices)
    usage = {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": proposed - accepted,
        },
    }
    return {"usage": usage, "timings": timings(reply.choices[0])}
