"""The child process that runs templates, the tokenizer, grammar checks and image decoders.

It reads a task from standard input and writes the result to standard output, until its input ends.
The gateway does not import this module, and so never loads llama.cpp.
"""

import functools
import signal
import sys

import msgspec
from msgspec.structs import replace

from common.errors import RequestError
from common.protocol.card import ModelCard
from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.prompt import tasks
from gateway.prompt.breakers import find_breakers
from gateway.prompt.budget import budget_of
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.images import decode_image
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.tasks import LENGTH_BYTES, Call, Refusal, Result, frame, refusal
from gateway.request import ChatPrompt, Inputs, Prediction, RawPrompt

_input_encoder = functools.cache(InputEncoder)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway to handle
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    encoders: dict[str, PromptEncoder] = {}
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)):
        if len(body := sys.stdin.buffer.read(length)) < length:
            return  # the gateway died while it wrote
        call = msgspec.json.decode(body, type=Call)
        result: Result | Refusal
        # SIGALRM ends the process even inside native code, and even if the gateway is gone.
        signal.setitimer(signal.ITIMER_REAL, call.seconds)
        try:
            if call.card and call.card_id not in encoders:
                encoders[call.card_id] = _load(call.card)
            if isinstance(call.task, tasks.DecodeImage):
                result = Result(images=[decode_image(call.task.source, call.task.limits)])
            else:
                result = run_task(call.task, encoders[call.card_id])
        except RequestError as error:
            result = Refusal(error.message, error.param, error.code)
        except (RecursionError, UnicodeEncodeError) as error:
            result = refusal(call.task, f"cannot be prepared: {error}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.buffer.write(frame(result))
        sys.stdout.buffer.flush()


def _load(card: ModelCard) -> PromptEncoder:
    try:
        encoder = PromptEncoder(card)
        if card.embedding:
            _input_encoder(encoder)
    except Exception as error:  # a damaged header can cause any kind
        raise RequestError(str(error)) from None
    return encoder


def run_task(task: tasks.Task, encoder: PromptEncoder) -> Result:
    vocabulary = encoder.vocabulary

    def pieces(tokens: list[int]) -> list[bytes]:
        return [vocabulary.piece(token, shows_control=True) for token in tokens]

    match task:
        case tasks.Prepare():
            return _prepare(task, encoder)
        case Inputs():
            return _input_encoder(encoder).encode(task)
        case Prediction():
            return Result(encoder.encode(task))
        case tasks.Render(prompt):
            return Result(text=encoder.render(prompt))
        case tasks.Tokenize():
            tokens = _tokenize(task, encoder)
            return Result(tokens, pieces(tokens) if task.with_pieces else [])
        case tasks.TokenizeSampling(texts, breakers):
            biased = [encoder.tokenize([t], "logit_bias", parses_control=False) for t in texts]
            return Result(biased=biased, breakers=find_breakers(breakers, vocabulary))
        case tasks.DescribeFormat():
            return Result(text=encoder.renderers.for_tools.description)
        case tasks.Detokenize():
            tokens = encoder.tokenize(task.tokens, "tokens", parses_control=False)
            return Result(text=b"".join(pieces(tokens)).decode(errors="replace"))
    ends = vocabulary.bos, vocabulary.eos
    return Result(pieces=[b"" if token is None else pieces([token])[0] for token in ends])


def _tokenize(task: tasks.Tokenize, encoder: PromptEncoder) -> list[int]:
    if encoder.card.embedding:
        return _input_encoder(encoder).tokenize(task)
    tokens = encoder.tokenize(task.parts, "content", parses_control=task.parses_control)
    return encoder.with_bos(tokens) if task.adds_bos else tokens


def _prepare(task: tasks.Prepare, encoder: PromptEncoder) -> Result:
    prompt = task.prompt
    if not isinstance(prompt, ChatPrompt):
        if isinstance(prompt, RawPrompt) and prompt.images:
            tokens, places = encoder.encode_with_images(prompt)
        else:
            tokens, places = encoder.encode(prompt), {}
        grammar, _ = constrain(Syntax(), None, None, task.format, encoder.vocabulary)
        return Result(tokens, grammar=grammar, places=places)
    (tokens, syntax, places), tools = encoder.encode_chat(prompt), prompt.tools
    is_constrained = task.format or (tools and tools.is_required)
    if prompt.is_continued and is_constrained and not syntax.is_reasoning:
        message = "A last assistant message cannot be continued under a format or forced tool."
        raise RequestError(message, param="messages", code="unsupported")
    chat_format = encoder.renderer_for(prompt).format
    grammar, syntax = constrain(syntax, chat_format.calls, tools, task.format, encoder.vocabulary)
    repeats = task.reasoning.format == "deepseek-legacy"
    if (repeats or task.reasoning.format == "none") and (syntax.reasoning or syntax.content):
        syntax = replace(syntax, keeps_markers=True, repeats_reasoning=repeats)
    tags = encoder.tags_of(chat_format) if syntax != Syntax() else {}
    budget = budget_of(task, tools, syntax, encoder)
    return Result(tokens, grammar=grammar, syntax=syntax, tags=tags, budget=budget, places=places)


if __name__ == "__main__":
    main()
