"""Runs one task, inside a child process."""

from msgspec.structs import replace

from common.errors import RequestError
from gateway.output.grammar import constrain
from gateway.output.syntax import CallStyle, Syntax
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.tasks import Detokenize, Prepare, Render, Result, Task, Tokenize
from gateway.request import ChatPrompt, Prediction


def run_task(task: Task, encoder: PromptEncoder) -> Result:
    vocabulary = encoder.vocabulary

    def pieces(tokens: list[int]) -> list[bytes]:
        return [vocabulary.piece(token, shows_control=True) for token in tokens]

    match task:
        case Prepare():
            return _prepare(task, encoder)
        case Prediction():
            return Result(encoder.encode(task))
        case Render(prompt):
            return Result(text=encoder.render(prompt))
        case Tokenize():
            tokens = encoder.tokenize(task.parts, "content", parses_control=task.parses_control)
            tokens = encoder.with_bos(tokens) if task.adds_bos else tokens
            return Result(tokens, pieces(tokens) if task.with_pieces else [])
        case Detokenize():
            tokens = encoder.tokenize(task.tokens, "tokens", parses_control=False)
            return Result(text=b"".join(pieces(tokens)).decode(errors="replace"))
    ends = vocabulary.bos, vocabulary.eos
    return Result(pieces=[b"" if token is None else pieces([token])[0] for token in ends])


def _prepare(task: Prepare, encoder: PromptEncoder) -> Result:
    prompt, tools = task.prompt, None
    style: CallStyle = "hermes"
    if isinstance(prompt, ChatPrompt):
        (tokens, syntax), tools = encoder.encode_chat(prompt), prompt.tools
        style = encoder.chat_format.call_style if tools else style
        is_constrained = task.format or (tools and tools.is_required)
        if prompt.is_continued and is_constrained and not syntax.is_reasoning:
            message = "A last assistant message cannot be continued under a format or forced tool."
            raise RequestError(message, param="messages", code="unsupported")
    else:
        tokens, syntax = encoder.encode(prompt), Syntax()
    grammar, syntax = constrain(syntax, style, tools, task.format)
    if task.keeps_reasoning and syntax.reasoning:  # it is then content, before any calls
        syntax = replace(syntax, reasoning=None, is_reasoning=False, calls_come_first=False)
    return Result(tokens, grammar=grammar, syntax=syntax)
