"""A release's cache folder: its models need no second download, and its measurements open."""

import json
import shutil

import msgspec
import pytest

from paceline.pair import ranking
from tests.compatibility.release import without_additions
from tests.support.processes import run_paceline
from tests.support.scripted import ScriptedModel, babble
from worker.costs import store
from worker.costs.calibration import FINE_SIZES, calibrate


def samples(release, pattern):
    paths = sorted((release.folder / "cache").glob(pattern))
    assert paths
    return paths


def test_cached_models_are_listed_and_found_offline(release, tiny_model, tmp_path):
    cache = shutil.copytree(release.folder / "cache", tmp_path / "paceline")
    variables = {"XDG_CACHE_HOME": str(tmp_path), "PACELINE_CACHE_DIR": ""}
    files = {}
    for path in samples(release, "models/*/manifest.json"):
        manifest = json.loads(path.read_text())
        files[manifest["source"]] = cache / "models" / path.parent.name / manifest["file"]
        files[manifest["source"]].symlink_to(tiny_model)
    _, *lines = run_paceline("models", **variables).stdout.splitlines()
    assert {line.split()[0] for line in lines} == files.keys()
    for source, file in files.items():
        assert run_paceline("pull", source, "--offline", **variables).stdout == f"{file}\n"


def test_a_cost_measurement_is_used_in_place_of_a_new_one(release, tmp_path):
    """A file's name is a hash of the machine and the build, so the sample takes today's name."""
    for sample in samples(release, "costs/*.json"):
        seconds = {
            int(size): each for size, each in json.loads(sample.read_text())["seconds"].items()
        }
        model = ScriptedModel(babble, cost=lambda _, one=seconds[1]: one)
        folder = tmp_path / sample.stem
        calibrate(model, FINE_SIZES, model.clock, folder, "setup")
        shutil.copy(sample, *folder.iterdir())
        measured = calibrate(model, FINE_SIZES, model.clock, folder, "setup")
        assert measured.seconds == pytest.approx(seconds)


def test_a_pair_measurement_is_read_whole(release):
    for sample in samples(release, "pairs/*.json"):
        released, saved = json.loads(sample.read_text()), store.read(sample, ranking._Stored)
        assert saved.format == ranking.FORMAT
        assert without_additions(msgspec.to_builtins(saved), released) == released
