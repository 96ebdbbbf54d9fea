"""Parses requests to embed or to rerank, and divides their inputs into jobs."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from gateway.dialects.fields import MAX_ITEMS, Json, invalid, parse
from gateway.dialects.options import priority_of, request_id_of
from gateway.request import MAX_CHOICES, GenerationRequest, Inputs, Prompt

# A job is what a worker takes at once, and what a later request may have to wait for. Jobs are
# made before their texts are tokenized, so their sizes are estimates.
_JOB_TOKENS, _CHARACTERS_PER_TOKEN, _SPECIAL_TOKENS = 1024, 4, 2
_MAX_TOKENS = 2**22  # reached only where many documents each repeat a long query

# Options that would change the result and are not supported, with the values that change nothing.
_UNSUPPORTED: Json = {
    **dict.fromkeys(["late_chunking", "stream"], (False,)),
    **dict.fromkeys(["truncation_direction", "truncation_side"], ("right", "Right")),
    "prompt_name": (),
    "add_special_tokens": (True,),
    "max_chunks_per_doc": (1,),
    "rank_fields": ([], ["text"]),
}

Texts = str | list[int | str | list[int]]


class _Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] = 0  # vLLM's; -1 is the context
    request_id: str | None = None
    priority: Any = None
    service_tier: Any = None


class EmbeddingBody(_Body, kw_only=True):
    input: Texts | None = None
    content: Texts | None = None  # llama-server's name, which asks for its form of reply
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=64)] | None = None


class Document(msgspec.Struct):
    text: str | list[str]
    image: Any = None


class RerankBody(_Body, kw_only=True):
    query: str | Document
    documents: list[str | Document] | None = None
    texts: list[str | Document] | None = None  # TEI's name, which asks for its form of reply
    top_n: Annotated[int, Meta(ge=0)] | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    return_text: bool = False
    raw_scores: bool = True


def parse_embedding(body: Json, *, is_openai: bool) -> tuple[EmbeddingBody, GenerationRequest]:
    param = "content" if body.get("input") is None and "content" in body else "input"
    given = body.get(param)
    if isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int):
        body = body | {param: [given]}  # one text's tokens may outnumber the limit on inputs
    _check_count(body.get(param), param)
    options = parse(body, EmbeddingBody, _UNSUPPORTED)
    items: list[str | list[int]] = []
    for index, item in enumerate(getattr(options, param)):
        if isinstance(item, int):
            raise invalid(f"{param}[{index}]", "must be a string or a list of token ids")
        items.append(item)
    needs_pooling = is_openai and param == "input"
    inputs = Inputs(items, param, dimensions=options.dimensions, needs_pooling=needs_pooling)
    return options, _request(options, inputs, "embd-")


def parse_rerank(body: Json) -> tuple[RerankBody, GenerationRequest, list[str]]:
    """Also returns the documents' texts."""
    param = "texts" if body.get("documents") is None and "texts" in body else "documents"
    _check_count(body.get(param), param)
    options = parse(body, RerankBody, _UNSUPPORTED)
    texts = [_text_of(each, f"{param}[{i}]") for i, each in enumerate(getattr(options, param))]
    query = _text_of(options.query, "query")
    inputs = Inputs([*texts], param, query, max_text_tokens=options.max_tokens_per_doc)
    return options, _request(options, inputs, "rerank-"), texts


def _check_count(items: Any, param: str) -> None:
    if items is None:
        raise invalid(param, "is required")
    if isinstance(items, list) and not 0 < len(items) <= MAX_ITEMS:
        raise invalid(param, f"takes 1 to {MAX_ITEMS} entries, not {len(items)}")


def _text_of(document: str | Document, param: str) -> str:
    if isinstance(document, str):
        return document
    if document.image:
        raise invalid(f"{param}.image", "is not supported: only text is reranked", "unsupported")
    return "".join(document.text)


def _request(options: _Body, inputs: Inputs, id_prefix: str) -> GenerationRequest:
    most = options.truncate_prompt_tokens
    inputs = msgspec.structs.replace(
        inputs,
        truncates=bool(options.truncate or most or inputs.max_text_tokens),
        max_tokens=most if most > 0 else None,
    )
    return GenerationRequest(
        id=request_id_of(options.request_id, id_prefix),
        prompts=_divided(inputs),
        model=options.model,
        priority=priority_of(options.priority, options.service_tier),
    )


def _divided(inputs: Inputs) -> list[Prompt]:
    """Divides inputs into jobs of about equal size, so that several workers can share them."""
    each = len(inputs.query or "") // _CHARACTERS_PER_TOKEN + _SPECIAL_TOKENS
    sizes = [
        each + len(item) // (_CHARACTERS_PER_TOKEN if isinstance(item, str) else 1)
        for item in inputs.items
    ]
    if (total := sum(sizes)) > _MAX_TOKENS:
        raise invalid(inputs.param, f"would take over {_MAX_TOKENS} tokens with the query in each")
    count = min(max(round(total / _JOB_TOKENS), 1), MAX_CHOICES)
    starts, before = {0: 0}, 0  # each job's first input, by the job's share of the total
    for index, size in enumerate(sizes):
        starts.setdefault(before * count // total, index)
        before += size
    bounds = zip(starts.values(), [*list(starts.values())[1:], len(sizes)], strict=True)
    return [
        msgspec.structs.replace(inputs, items=inputs.items[start:end], first_index=start)
        for start, end in bounds
    ]
