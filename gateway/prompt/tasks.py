"""What the gateway asks of a child process, and what it gets back."""

import msgspec

from gateway.output.syntax import Syntax
from gateway.request import ChatPrompt, Format, Prediction, Prompt, field_of


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """A prompt's tokens, and what its reply is held to."""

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
    """The pieces of BOS and EOS."""


Task = Prepare | Prediction | Render | Tokenize | Detokenize | Describe


class Answer(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    tokens: list[int] = []
    pieces: list[bytes] = []
    text: str = ""
    grammar: str | None = None
    syntax: Syntax = Syntax()


def subject_of(task: Task) -> tuple[str, str]:
    """What to call it in an error, and the field at fault."""
    match task:
        case Prepare(format=Format(param=param)):
            return f"prompt or `{param}`", param
        case Prepare(prompt) | Render(prompt):
            return "prompt", field_of(prompt)
        case Prediction():
            return "prediction", "prediction"
    return "text", "tokens" if isinstance(task, Detokenize) else "content"
