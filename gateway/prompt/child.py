"""The process in which templates, the tokenizer and grammars' checks run, and its frames.

It reads a task from standard input and writes the answer to standard output, until its input ends.
"""

import signal
import sys

import msgspec

from common.errors import RequestError, SetupError
from common.protocol.card import ModelCard
from gateway.prompt.tasks import Answer, Task, subject_of

LENGTH_BYTES = 4


class Question(msgspec.Struct, frozen=True):
    card_id: str
    card: ModelCard | None  # sent once
    task: Task
    seconds: float


class Refusal(msgspec.Struct, frozen=True, tag=True):
    message: str
    param: str | None
    code: str


def frame(message: Question | Answer | Refusal) -> bytes:
    body = msgspec.json.encode(message)  # MessagePack has no room for a schema's large numbers
    return len(body).to_bytes(LENGTH_BYTES) + body


def main() -> None:
    # Imported here so that the gateway, which imports the frames, never loads llama.cpp.
    from gateway.prompt.answers import answer_to
    from gateway.prompt.encoder import PromptEncoder

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway to handle
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    encoders: dict[str, PromptEncoder] = {}
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)):
        if len(body := sys.stdin.buffer.read(length)) < length:
            return  # the gateway died while it wrote
        question = msgspec.json.decode(body, type=Question)
        answer: Answer | Refusal
        try:
            if question.card and question.card_id not in encoders:
                encoders[question.card_id] = PromptEncoder(question.card)
            # SIGALRM ends the process even inside native code, and even if the gateway is gone.
            signal.setitimer(signal.ITIMER_REAL, question.seconds)
            answer = answer_to(question.task, encoders[question.card_id])
        except RequestError as error:
            answer = Refusal(error.message, error.param, error.code)
        except (RecursionError, UnicodeEncodeError) as error:
            noun, param = subject_of(question.task)
            answer = Refusal(f"The {noun} cannot be prepared: {error}", param, "invalid_request")
        except SetupError as error:
            sys.exit(f"paceline: {error}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.buffer.write(frame(answer))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
