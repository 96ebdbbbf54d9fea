"""Reading and rewriting a GGUF's header."""

import gguf
import pytest

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from common.protocol.card import ModelCard


def test_values_equal_those_of_the_gguf_package(tiny_model):
    header = GgufHeader.read(tiny_model)
    fields = gguf.GGUFReader(tiny_model).fields
    expected = {
        key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")
    }
    assert {key: header.get(key) for key in header.entries} == expected


@pytest.mark.parametrize(
    ("length", "message"),
    [(0, "not a GGUF"), (10, "inside its header"), (5000, "inside its header"), (-40, r"\d+ of ")],
)
def test_a_cut_file_is_refused(tiny_model, tmp_path, length, message):
    path = tmp_path / "cut.gguf"
    path.write_bytes(tiny_model.read_bytes()[:length])
    with pytest.raises(SetupError, match=message):
        GgufHeader.read(path)


def test_the_header_of_a_split_model_loads_as_a_vocabulary_alone(tiny_model):
    three_as_uint16 = bytes([2, 0, 0, 0, 3, 0])
    header = GgufHeader({**GgufHeader.read(tiny_model).entries, "split.count": three_as_uint16})
    assert Vocabulary(header).size == 600


def test_models_share_a_queue_only_with_the_same_name_and_vocabulary(
    small_model, medium_model, tiny_model
):
    def queue(name, path):
        return ModelCard.of(name, GgufHeader.read(path), 100).queue

    assert queue("a b", small_model) == queue("a b", medium_model)
    assert queue("a b", small_model) != queue("a b", tiny_model)
    assert queue("a b", small_model) != queue("a/b", small_model)
