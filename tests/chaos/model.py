"""The model of a chaos run, and its worker process."""

import logging
import sys
import time
import zlib
from pathlib import Path

import numpy as np

from common.broker.connection import connect_for_serving
from common.protocol.card import ModelCard
from common.protocol.defaults import STALL_SECONDS, WORKER_LEASE_SECONDS
from tests.support.scripted import ScriptedModel, engine_parts, sure_of
from tests.support.scripted_worker import CACHING, CELLS, MODEL_NAME, load_vocabulary
from worker.config import Timeouts
from worker.main import run_worker
from worker.slots.slot import WorkerVocabulary

SLOTS = 8
STEP_SECONDS = 0.03
# Few enough that stop strings often begin and sometimes end, with tokens that are half characters.
_WORDS = " one two red fox,\n한글 🦊"
STOPS = [" red fox", " one two one", "\n\n"]


class Chatter:
    """Each token depends on all before it, so one that is lost or repeated changes the rest."""

    def __init__(self, model_path):
        self.header, vocabulary = load_vocabulary(model_path)
        self.size, self.tokenize = vocabulary.size, vocabulary.tokenize
        self.vocabulary = WorkerVocabulary(vocabulary.piece, vocabulary.end_tokens)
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

    def target(self):
        return ScriptedModel(self.logits, size=self.size, cells=CELLS)


def main(redis_url, model_path):
    logging.basicConfig(level=logging.INFO)
    chatter = Chatter(Path(model_path))
    target = chatter.target()
    target.during_pass = lambda: time.sleep(STEP_SECONDS)
    draft = ScriptedModel(chatter.draft, size=chatter.size, cells=CELLS)
    parts = engine_parts(
        target, draft, speculate=2, slots=SLOTS, vocabulary=chatter.vocabulary, caching=CACHING
    )
    card = ModelCard.of(MODEL_NAME, chatter.header, CELLS)
    timeouts = Timeouts(lease=WORKER_LEASE_SECONDS, stall=STALL_SECONDS, drain=30)
    run_worker(parts, card, connect_for_serving(redis_url), timeouts)


if __name__ == "__main__":
    main(*sys.argv[1:])
