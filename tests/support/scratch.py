"""Keeps a test run's files in one temporary folder, so that the run leaves nothing behind."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from paceline.settings.shared import CacheSettings
from tests.support.processes import ROOT

# For the tools' own caches, which make the next run faster.
_TOOL_CACHES = ROOT / ".venv/test-caches"


@contextmanager
def scratch_folder():
    """Points this process and its children at the folder for their temporary and cached files.
    Downloaded models stay in the user's cache, since they are slow to fetch again."""
    models = CacheSettings(cache_dir=None).cache / "models"
    models.mkdir(parents=True, exist_ok=True)
    # The name is short because a Unix socket's path has only about 100 characters.
    with tempfile.TemporaryDirectory(prefix="t") as folder:
        cache = Path(folder, "cache")
        (cache / "paceline").mkdir(parents=True)
        (cache / "paceline/models").symlink_to(models)
        os.environ.update(TMPDIR=folder, XDG_CACHE_HOME=str(cache), HF_HOME=HF_HOME)
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(_TOOL_CACHES / "hypothesis")
        os.environ.setdefault("PIP_CACHE_DIR", str(_TOOL_CACHES / "pip"))
        tempfile.tempdir = None  # it is looked up again
        yield
