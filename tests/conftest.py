"""The models and servers that tests share, the markers, and the order of the files.

Nothing is skipped: a program or model that is missing fails the tests that need it.
"""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import HealthCheck, settings

from paceline.models.pull import pull
from paceline.models.reference import parse_reference
from paceline.settings.shared import CacheSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import RedisServer, find_program
from tests.support.scratch import scratch_folder

# No test is timed, and each run tries the same cases.
settings.register_profile(
    "steady", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("steady")

# Test files run side by side, and the servers' threads would spin while they wait for a core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"

# A test gets a marker from the fixtures that it uses, directly or through others.
_MARKING_FIXTURES = {
    "model": {"small_model", "medium_model", "small_checkpoint", "make_tiny_model"},
    "browser": {"browser"},
}
# These start first, so that no core is left alone with a long file at the end of a run.
_LONGEST_FILES = (
    "chaos/test_chaos.py",
    "end_to_end/test_devices.py",
    "deployment/test_package.py",
    "paceline/check/test_check.py",
    "end_to_end/test_failover.py",
    "end_to_end/test_commands.py",
    "end_to_end/test_llama_server_flags.py",
    "end_to_end/test_drafters.py",
    "end_to_end/test_redis_faults.py",
    "end_to_end/test_real_clients.py",
    "worker/kv/test_architectures.py",
    "worker/kv/test_pool.py",
    "worker/speculation/planning/test_planner.py",
    "worker/draft_server/test_remote_drafts.py",
    "worker/backend/kernels/test_models.py",
    "worker/sampling/test_sampler.py",
)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variables
        stack = ExitStack()
        stack.enter_context(scratch_folder())
        config.add_cleanup(stack.close)


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in _MARKING_FIXTURES.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(marker)
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pull_model(reference):
    return pull(parse_reference(reference), CacheSettings(cache_dir=None).cache)


@pytest.fixture(scope="session")
def small_model():
    return pull_model(f"{SMALL}:Q8_0")


@pytest.fixture(scope="session")
def medium_model():
    return pull_model(f"{MEDIUM}:Q8_0")


@pytest.fixture(scope="session")
def small_checkpoint():
    return Path(snapshot_download(SMALL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def make_tiny_model(tmp_path_factory):
    """Returns a function that makes a GGUF of random weights with a SentencePiece vocabulary."""

    def make(**options):
        folder = tmp_path_factory.mktemp("tiny")
        write_checkpoint(folder / "checkpoint", **options)
        return pull(parse_reference(f"{folder}/checkpoint:F32"), folder / "cache")

    return make


@pytest.fixture(scope="session")
def tiny_model(make_tiny_model):
    return make_tiny_model()


@pytest.fixture(scope="session")
def certificate_and_key(tmp_path_factory):
    """Returns the paths of a self-signed certificate for 127.0.0.1 and of its key."""
    folder = tmp_path_factory.mktemp("tls")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ("-keyout", key, "-out", certificate)
    subprocess.run(
        [find_program("openssl"), *command.split(), *files], check=True, capture_output=True
    )
    return certificate, key


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import running_chromium  # most test processes need no Playwright

    with running_chromium() as browser:
        yield browser


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def redis_server():
    server = RedisServer()
    yield server
    server.close()
