"""A real drafter process around the model that a `ScriptedWorker` echoes with."""

import logging
import sys
from functools import partial
from pathlib import Path

from common.broker.connection import connect_for_serving
from common.host.naming import new_name
from common.model_file.gguf_header import GgufHeader
from tests.support.scripted import RealClock, ScriptedModel
from tests.support.scripted_worker import echo
from tests.support.simulated_drafter import draft_engine
from worker.draft_server.process import DraftServer, run_draft_server

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    header = GgufHeader.read(Path(sys.argv[2]))
    size = len(header.get("tokenizer.ggml.tokens"))
    model = ScriptedModel(
        partial(echo, size=size),
        size=size,
        cells=2**15,
        cost=lambda tokens: 0.002 + tokens / 1e4,
        clock=RealClock(),
    )
    run_draft_server(
        DraftServer(draft_engine(model, new_name()), header, connect_for_serving(sys.argv[1]))
    )
