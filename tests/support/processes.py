"""Real Redis and Paceline processes for tests."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from functools import cached_property
from pathlib import Path

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from common.broker.connection import connect
from common.errors import SetupError
from paceline.up.redis_server import private_redis_command
from tests.support.waiting import DEADLINE_SECONDS, wait_for

PACELINE = [sys.executable, "-m", "paceline"]
ROOT = Path(__file__).parents[2]
# A starting worker times a pass at each batch size, and a real model's large ones take seconds.
SMALL_BATCHES = ("--ubatch-size", "32")
# A worker on RPC devices times many passes first, while other tests share the cores.
_START_SECONDS = 280


def find_program(*names):
    """Returns the first of these programs that is on the PATH, or where `make test` put it."""
    for name in names:
        if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
            return found
    raise AssertionError(f"{names[0]} is not installed; `make test` tries to obtain it")


def environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("PACELINE_")} | variables


def run_paceline(*arguments, **variables):
    command = [*PACELINE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**variables))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def metric_total(page, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == f"paceline_{name}" and labels.items() <= sample.labels.items()
    )


class RedisServer:
    def __init__(self, *options):
        """`options` override those of the private Redis that `paceline up` starts."""
        self._options = [str(option) for option in options]
        self._folder = Path(tempfile.mkdtemp())  # short enough for a socket's path
        self.url = f"unix://{self._folder}/redis.sock"
        self.start()

    def start(self):
        command = private_redis_command(self._folder / "redis.sock")
        self.process = subprocess.Popen([*command, *self._options])
        self.client = wait_for(self._try_to_connect)

    def _try_to_connect(self):
        try:
            return connect(self.url)
        except SetupError:
            return None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self._folder)


class Process:
    """A command in the background: `paceline`, unless `program` is given."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for streams that a test has left open

    def __init__(self, *arguments, program=PACELINE, cwd=None, variables=None):
        descriptor, name = tempfile.mkstemp()
        self._log = Path(name)
        command = [*program, *map(str, arguments)]
        self.process = subprocess.Popen(
            command,
            stdout=descriptor,
            stderr=descriptor,
            cwd=cwd,
            env=environment(**variables or {}),
        )
        os.close(descriptor)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_line(self, pattern):
        def find():
            assert self.process.poll() is None, self.output
            return re.search(pattern, self.output)

        return wait_for(find, _START_SECONDS)

    def close(self):
        self.process.send_signal(self.stop_signal)
        try:
            self.process.wait(DEADLINE_SECONDS)
        finally:
            self.process.kill()
        output = self.output
        self._log.unlink()
        assert "Traceback" not in output, output


class Server(Process):
    """`paceline gateway` or `paceline up`, with an HTTP client and an OpenAI client for it."""

    def __init__(self, command, *arguments, key=None, ready=None, **options):
        """Waits for the line that has `ready` before the URL."""
        super().__init__(command, "--port", "0", *arguments, **options)
        ready = ready or ("ready at" if command == "up" else "listening on")
        try:
            self.url = self.wait_for_line(rf"{ready} ([^\s\"]+)[\n\"]")[1]
        except BaseException:  # nobody else holds this object, so nobody else could close it
            self.process.kill()
            raise
        self._key = key
        self.http = httpx2.Client(base_url=self.url, timeout=DEADLINE_SECONDS * 2)
        if key:
            self.http.headers["Authorization"] = f"Bearer {key}"

    @cached_property
    def sdk(self):
        import openai  # scripted workers import this module too, and would start twice as slowly

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0)

    def get(self, path):
        return self.http.get(path).json()

    def metric(self, path, name, **labels):
        return metric_total(self.http.get(path).text, name, **labels)

    def busy_slots(self):
        return [slot for slot in self.get("/slots") if slot["is_processing"]]

    def state_of(self, request_id):
        return self.get(f"/v1/requests/{request_id}").get("state")

    def wait_for_workers(self, count):
        """Also calls /health, which makes the gateway load its workers' model cards."""
        wait_for(lambda: len({slot["worker"] for slot in self.get("/slots")}) == count)
        self.http.get("/health")
