"""The model of a chaos run, and its worker and drafter processes."""

import logging
import sys
import zlib
from pathlib import Path

import numpy as np

from common.broker.connection import connect_for_serving
from common.host.naming import new_name
from common.protocol.card import ModelCard
from common.protocol.defaults import STALL_SECONDS, WORKER_LEASE_SECONDS
from tests.support.scripted import RealClock, ScriptedModel, engine_parts, sure_of
from tests.support.scripted_worker import (
    CACHING,
    CELLS,
    MODEL_NAME,
    load_vocabulary,
    worker_vocabulary_of,
)
from tests.support.simulated_drafter import draft_engine
from worker.config import Timeouts
from worker.draft_server.process import DraftServer, run_draft_server
from worker.main import run_worker

# Each worker's slots and the seconds of its step. The first is quick and wide enough to send
# several steps in one call, and to join their events.
WORKERS = [(16, 0.012), (4, 0.03), (4, 0.03)]
# Few enough that stop strings often begin and sometimes end, with tokens that are half characters.
_WORDS = " one two red fox,\n한글 🦊"
STOPS = [" red fox", " one two one", "\n\n"]


class Chatter:
    """Each token depends on all before it, so one that is lost or repeated changes the rest."""

    def __init__(self, model_path):
        self.header, vocabulary = load_vocabulary(model_path)
        self.size, self.tokenize = vocabulary.size, vocabulary.tokenize
        self.vocabulary = worker_vocabulary_of(model_path)
        self._words = sorted(set(self.tokenize(_WORDS, parse_control=False)))

    def logits(self, context):
        rng = np.random.default_rng(zlib.crc32(np.array(context, np.int32).tobytes()))
        logits = np.full(self.size, -30, np.float32)
        logits[self._words] = rng.normal(0, 1.5, len(self._words))
        return logits

    def draft(self, context):
        """A draft that is wrong at every third position."""
        is_wrong = len(context) % 3 == 0
        return sure_of(self._words[0] if is_wrong else self.logits(context).argmax(), self.size)

    def model(self, script, **options):
        return ScriptedModel(script, size=self.size, cells=CELLS, **options)


def serve(chatter, client, number, sickness_file):
    """Runs a worker, whose logits are all NaN while that file exists."""
    (slots, seconds), sickness = WORKERS[int(number)], Path(sickness_file)
    nonsense = np.full(chatter.size, np.nan, np.float32)
    target = chatter.model(
        lambda context: nonsense if sickness.exists() else chatter.logits(context),
        clock=RealClock(),
        cost=lambda _: seconds,
    )
    draft, vocabulary = chatter.model(chatter.draft), chatter.vocabulary
    parts = engine_parts(
        target, draft, speculate=2, slots=slots, vocabulary=vocabulary, caching=CACHING
    )
    card = ModelCard.of(MODEL_NAME, chatter.header, CELLS)
    timeouts = Timeouts(lease=WORKER_LEASE_SECONDS, stall=STALL_SECONDS, drain=30)
    run_worker(parts, card, client, timeouts)


def draft(chatter, client):
    model = chatter.model(chatter.logits, clock=RealClock(), cost=lambda _: 0.006)
    run_draft_server(DraftServer(draft_engine(model, new_name(), slots=4), chatter.header, client))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    redis_url, model_path, *options = sys.argv[1:]
    run = serve if options else draft
    run(Chatter(Path(model_path)), connect_for_serving(redis_url), *options)
