"""The process in which templates and the native tokenizer run, and the frames it exchanges.

It reads a task from standard input and writes the answer to standard output, until its input ends.
"""

import signal
import sys

import msgspec

from common.card import ModelCard
from common.errors import RequestError, SetupError
from gateway.request import Text

LENGTH_BYTES = 4


class Task(msgspec.Struct, frozen=True):
    card_id: str
    card: ModelCard | None  # sent once
    text: Text
    seconds: float


class Answer(msgspec.Struct, frozen=True):
    tokens: list[int] = []
    error: str | None = None
    param: str | None = None
    code: str = ""


def frame(message: Task | Answer) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body


def main() -> None:
    # Imported here so that the gateway, which imports the frames, never loads llama.cpp.
    from gateway.prompt.encoder import PromptEncoder

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway to handle
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    encoders: dict[str, PromptEncoder] = {}
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)):
        if len(body := sys.stdin.buffer.read(length)) < length:
            return  # the gateway died while it wrote
        task = msgspec.msgpack.decode(body, type=Task)
        try:
            if task.card and task.card_id not in encoders:
                encoders[task.card_id] = PromptEncoder(task.card)
            # SIGALRM ends the process even inside native code, and even if the gateway is gone.
            signal.setitimer(signal.ITIMER_REAL, task.seconds)
            answer = Answer(encoders[task.card_id].encode(task.text))
        except RequestError as error:
            answer = Answer(error=error.message, param=error.param, code=error.code)
        except SetupError as error:
            sys.exit(f"paceline: {error}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.buffer.write(frame(answer))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
