import pytest

from tests.support.architectures import write_gguf
from tests.support.checkpoints import TOKENS, model_config
from tests.worker.kv.real_models import EXACT, STATES, Model
from tests.worker.kv.traffic import POOL_CELLS


@pytest.fixture(scope="module")
def write(make_tiny_model, tmp_path_factory):
    padded = make_tiny_model(vocab_size=TOKENS + 40)

    def write(kind, **options):
        return write_gguf(tmp_path_factory.mktemp("kind") / "model.gguf", kind, padded, **options)

    return write


@pytest.fixture
def open_model(cleanup):
    def open_model(path, **options):
        model = Model(model_config(path, **{"cells": POOL_CELLS, **EXACT, **STATES} | options))
        cleanup.callback(model.close)
        return model

    return open_model
