"""The child process that runs templates, the tokenizer and grammar checks, and its messages.

It reads a task from standard input and writes the result to standard output, until its input ends.
"""

import signal
import sys

import msgspec

from common.errors import RequestError, SetupError
from common.protocol.card import ModelCard
from gateway.prompt.tasks import Result, Task, subject_of

LENGTH_BYTES = 4


class Call(msgspec.Struct, frozen=True):
    card_id: str
    card: ModelCard | None  # only in a child's first call for this card
    task: Task
    seconds: float


class Refusal(msgspec.Struct, frozen=True, tag=True):
    message: str
    param: str | None
    code: str


def frame(message: Call | Result | Refusal) -> bytes:
    body = msgspec.json.encode(message)  # MessagePack has no room for a schema's large numbers
    return len(body).to_bytes(LENGTH_BYTES) + body


def main() -> None:
    # Imported here so that the gateway, which imports the messages, never loads llama.cpp.
    from gateway.prompt.encoder import PromptEncoder
    from gateway.prompt.run_task import run_task

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway to handle
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    encoders: dict[str, PromptEncoder] = {}
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)):
        if len(body := sys.stdin.buffer.read(length)) < length:
            return  # the gateway died while it wrote
        call = msgspec.json.decode(body, type=Call)
        result: Result | Refusal
        try:
            if call.card and call.card_id not in encoders:
                encoders[call.card_id] = PromptEncoder(call.card)
            # SIGALRM ends the process even inside native code, and even if the gateway is gone.
            signal.setitimer(signal.ITIMER_REAL, call.seconds)
            result = run_task(call.task, encoders[call.card_id])
        except RequestError as error:
            result = Refusal(error.message, error.param, error.code)
        except (RecursionError, UnicodeEncodeError) as error:
            noun, param = subject_of(call.task)
            result = Refusal(f"The {noun} cannot be prepared: {error}", param, "invalid_request")
        except SetupError as error:
            sys.exit(f"paceline: {error}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.buffer.write(frame(result))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
