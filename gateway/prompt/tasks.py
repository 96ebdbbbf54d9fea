"""The tasks that the gateway gives a child process, and their result."""

import msgspec

from gateway.output.syntax import Syntax
from gateway.request import ChatPrompt, Format, Prediction, Prompt


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """Tokenizes a prompt, and builds the grammar and syntax of its reply."""

    prompt: Prompt
    format: Format | None = None
    keeps_reasoning: bool = False


class Render(msgspec.Struct, frozen=True, tag=True):
    prompt: ChatPrompt


class Tokenize(msgspec.Struct, frozen=True, tag=True):
    parts: list[str | int]
    adds_bos: bool = False
    parses_control: bool = True
    with_pieces: bool = False


class Detokenize(msgspec.Struct, frozen=True, tag=True):
    tokens: list[int]


class Describe(msgspec.Struct, frozen=True, tag=True):
    """Gets the pieces of BOS and EOS."""


Task = Prepare | Prediction | Render | Tokenize | Detokenize | Describe


class Result(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    tokens: list[int] = []
    pieces: list[bytes] = []
    text: str = ""
    grammar: str | None = None
    syntax: Syntax = Syntax()


def subject_of(task: Task) -> tuple[str, str]:
    """Returns what an error calls the task's input, and the field at fault."""
    match task:
        case Prepare(format=Format(param=param)):
            return f"prompt or `{param}`", param
        case Prepare(prompt) | Render(prompt):
            return "prompt", prompt.param
        case Prediction():
            return "prediction", "prediction"
    return "text", "tokens" if isinstance(task, Detokenize) else "content"
