"""Projectors that do not fit, the flags of a projector, and its place in the memory plan."""

import numpy as np
import pytest

from common.errors import SetupError
from common.protocol.card import VISION
from paceline.memory_report import describe, make_plan
from paceline.settings.build_worker_config import worker_config
from tests.support import heads, vision
from tests.support.settings import settings
from worker.backend.llama.footprint import COMPUTE, COPIED
from worker.backend.vision import Tile
from worker.startup import load

FLAGS = "-t 1 -c 256 --speculate off"


@pytest.fixture
def start(tmp_path, cleanup):
    def start(model, flags=""):
        parts, card = load(worker_config(settings(f"-m {model} {FLAGS} -ub 32 {flags}"), tmp_path))
        cleanup.callback(parts.target.pool.model.close)
        assert (VISION in card.abilities) == (parts.vision is not None)
        return parts.vision

    return start


def cells_of(found, side):
    (layout,) = found.projector.lay_out([vision.image(1, 1, side, side)])
    return sum(part.cells for part in layout if isinstance(part, Tile))


def damaged():
    return heads.changed(
        vision.idefics3(), tensors={"mm.model.fc.weight": np.full((64, 128), np.nan)}
    )


@pytest.mark.parametrize(
    ("projector", "has_markers", "flags", "cause"),
    [
        (
            vision.idefics3(width=48),
            True,
            "",
            r"text model \(n_embd = 64\) and mmproj \(n_embd = 48",
        ),
        (vision.idefics3(), False, "", "vocabulary lacks the tokens that mark an image"),
        (vision.gemma3(), True, "-ub 8", "one pass of 16 tokens, and the smallest of .* is 8"),
        (heads.changed(vision.gemma3(), {"projector_type": "new"}), True, "", "unknown projector"),
        (damaged(), True, "", "is damaged"),
    ],
)
def test_a_misfit_is_an_error_if_it_is_named_and_otherwise_a_warning(
    projector, has_markers, flags, cause, start, tmp_path, caplog
):
    model = (vision.write_model if has_markers else heads.write)(tmp_path / "m.gguf", heads.llama())
    path = heads.write(tmp_path / "mmproj-F16.gguf", projector)
    with pytest.raises(SetupError, match=cause):
        start(model, f"--mmproj {path} {flags}")
    assert start(model, flags) is None
    assert "m will take no images" in caplog.text


def test_a_model_is_not_taken_for_a_projector(files_of, start):
    model = files_of("tiled").model
    with pytest.raises(SetupError, match="is not a projector for images"):
        start(model, f"--mmproj {model}")


def test_flags_bound_an_images_tokens_or_turn_images_off(files_of, start):
    model = files_of("m-rope").model
    usual, bounded = start(model), start(model, "--image-min-tokens 25 --image-max-tokens 64")
    assert [cells_of(usual, side) for side in (24, 800)] == [9, 256]
    assert [cells_of(bounded, side) for side in (24, 800)] == [25, 64]
    assert start(model, "--no-mmproj") is None
    with pytest.raises(SetupError, match="--image-min-tokens is above"):
        start(model, "--image-min-tokens 65 --image-max-tokens 64")


def test_the_plan_counts_the_projector(files_of, tmp_path):
    files = files_of("tiled")
    flags = [settings(f"-m {files.model} {FLAGS} {each}") for each in ("", "--no-mmproj")]
    seeing, blind = (make_plan(worker_config(each, tmp_path), [each]) for each in flags)
    parts = seeing.sizes["projector"]["CPU"]
    assert 0.9 < parts[COPIED] / files.projector.stat().st_size < 1
    assert parts[COMPUTE] > 256 * 2**20
    assert seeing.needed["CPU"] - blind.needed["CPU"] == parts.sum()
    assert any(line.split()[:2] == ["projector", "CPU"] for line in describe(seeing))
