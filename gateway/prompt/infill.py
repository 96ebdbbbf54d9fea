"""Lays out a request to fill in the middle, as llama-server does."""

from collections.abc import Callable

from common.errors import RequestError
from common.model_file.vocabulary import FimTokens
from gateway.request import InfillPrompt

_SNIPPET = "\n\n--- snippet ---\n\n"


def infill_tokens(
    prompt: InfillPrompt, fim: FimTokens, tokenize: Callable[[str], list[int]], room: int
) -> list[int]:
    """Returns the prompt. Other files are only hints, so they are cut from the front to fit."""
    if fim.prefix is None or fim.suffix is None or fim.middle is None:
        message = f"`{prompt.param}` needs a model with tokens for filling in the middle."
        raise RequestError(message, param=prompt.param, code="unsupported")
    main = [fim.prefix, *tokenize(prompt.prefix), *tokenize(prompt.typed)]
    main += [fim.suffix, *tokenize(prompt.suffix), fim.middle]

    def heading(token: int | None, name: str, otherwise: str = "") -> list[int]:
        return tokenize(otherwise) if token is None else [token, *tokenize(f"{name}\n")]

    if prompt.files is None:
        return main
    context = heading(fim.repository, "myproject")
    for name, text in prompt.files:
        context += heading(fim.file, name, _SNIPPET) + tokenize(text)
    context += heading(fim.file, "filename")
    return context[max(len(context) + len(main) - room, 0) :] + main
