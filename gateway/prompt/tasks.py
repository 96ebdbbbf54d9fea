"""The messages between the gateway and a child process: tasks, and their results."""

import msgspec

from common.protocol.card import ModelCard
from common.protocol.images import Image
from common.protocol.messages import Breaker
from common.protocol.sections import ReasoningBudget
from gateway.config import ImageLimits
from gateway.output.syntax import Syntax
from gateway.reasoning import Reasoning
from gateway.request import ChatPrompt, Format, Inputs, Prediction, Prompt

LENGTH_BYTES = 4


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """Tokenizes a prompt, and builds the grammar and syntax of its reply."""

    prompt: Prompt
    format: Format | None = None
    reasoning: Reasoning = Reasoning()


class Render(msgspec.Struct, frozen=True, tag=True):
    prompt: ChatPrompt


class Tokenize(msgspec.Struct, frozen=True, tag=True):
    parts: list[str | int]
    adds_bos: bool = False
    parses_control: bool = True
    with_pieces: bool = False


class Detokenize(msgspec.Struct, frozen=True, tag=True):
    tokens: list[int]


class TokenizeSampling(msgspec.Struct, frozen=True, tag=True):
    """Finds the tokens of the texts in `logit_bias`, and those of DRY's sequence breakers."""

    biased: list[str]
    breakers: list[str]


class Describe(msgspec.Struct, frozen=True, tag=True):
    """Gets the pieces of BOS and EOS."""


class DescribeFormat(msgspec.Struct, frozen=True, tag=True):
    """Gets a line on the model's chat format."""


class DecodeImage(msgspec.Struct, frozen=True, tag=True):
    """The one task that needs no model."""

    source: str
    limits: ImageLimits


_Description = Describe | DescribeFormat
_Tokenizing = Tokenize | Detokenize | TokenizeSampling
Task = Prepare | Prediction | Inputs | Render | _Tokenizing | _Description


class Call(msgspec.Struct, frozen=True):
    card_id: str
    card: ModelCard | None  # only in a child's first call for this card
    task: Task | DecodeImage
    seconds: float


class Result(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    tokens: list[int] = []
    pieces: list[bytes] = []
    text: str = ""
    biased: list[list[int]] = []  # the tokens of each text
    breakers: list[Breaker] = []
    grammar: str | None = None
    syntax: Syntax = Syntax()
    tags: dict[int, str] = {}  # for the job
    budget: ReasoningBudget | None = None
    input_lengths: list[int] = []
    query_length: int = 0
    places: dict[str, int] = {}  # by an image's marker, how many tokens come before it
    images: list[Image] = []


class Refusal(msgspec.Struct, frozen=True, tag=True):
    message: str
    param: str | None
    code: str = "invalid_request"
    status: int = 400


def refusal(task: Task | DecodeImage, problem: str) -> Refusal:
    """Returns a refusal that names the task's input, and the field at fault."""
    match task:
        case Prepare(format=Format(param=param)):
            return Refusal(f"The prompt or `{param}` {problem}", param)
        case Prepare(prompt) | Render(prompt):
            return Refusal(f"The prompt {problem}", prompt.param)
        case Inputs(param=param):
            return Refusal(f"A text in `{param}` {problem}", param)
        case Prediction():
            return Refusal(f"The prediction {problem}", "prediction")
        case TokenizeSampling(biased):
            param = "logit_bias" if biased else "dry_sequence_breakers"
            return Refusal(f"The text in `{param}` {problem}", param)
        case DecodeImage():
            return Refusal("could not be decoded: it took too long, or crashed the decoder", None)
        case DescribeFormat():
            return Refusal(f"The chat template {problem}", None)
        case Describe():
            return Refusal(f"The vocabulary {problem}", None)
    return Refusal(f"The text {problem}", "tokens" if isinstance(task, Detokenize) else "content")


def frame(message: Call | Result | Refusal) -> bytes:
    body = msgspec.json.encode(message)  # MessagePack has no room for a schema's large numbers
    return len(body).to_bytes(LENGTH_BYTES) + body
