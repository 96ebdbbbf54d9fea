"""The Compose files, read by Compose itself. Their services run here as plain processes."""

import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import httpx2
import pytest
import yaml

from paceline.bench.processes import free_port
from paceline.up.redis_server import find_redis_server
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import ROOT, Process, environment, find_program
from tests.support.requests import CHAT, chat
from tests.support.waiting import wait_for

CPU = ["docker-compose.yml"]
CUDA = [*CPU, "docker-compose.cuda.yml"]
SCRIPTS = Path(sysconfig.get_path("scripts"))


def services_of(files, folder, settings=""):
    """Returns the services as Compose resolves them in a folder whose .env holds `settings`."""
    (folder / ".env").write_text(settings)
    for name in files:
        shutil.copy(ROOT / name, folder)
    own = SCRIPTS / "docker-compose"
    program = [own] if own.exists() else [find_program("docker"), "compose"]
    command = [*program, *(f"--file={name}" for name in files), "config", "--format=json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment())
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("files", [CPU, CUDA], ids=["cpu", "cuda"])
def test_both_variants_are_pinned_checked_and_published_on_loopback_alone(files, tmp_path):
    services = services_of(files, tmp_path)
    published = {(n, p["host_ip"]) for n, each in services.items() for p in each.get("ports", [])}
    assert published == {("gateway", "127.0.0.1"), ("grafana", "127.0.0.1")}
    assert all(each["healthcheck"]["test"] for each in services.values())

    worker = services["worker"]
    images = [each["image"] for each in services.values() if "build" not in each]
    images += re.findall(r"_IMAGE=(\S+)", (ROOT / "Dockerfile").read_text())
    images += [v for k, v in worker["build"].get("args", {}).items() if k.endswith("_IMAGE")]
    assert all(re.search(r":.*(\d+\.\d+\.\d+|\d{8})", image) for image in images), images
    assert ("gpu" in json.dumps(worker.get("deploy"))) == (files == CUDA)


def test_the_cuda_image_is_built_for_the_architecture_given(tmp_path):
    arguments = services_of(CUDA, tmp_path, "CUDA_ARCH=89")["worker"]["build"]["args"]
    assert arguments["BACKEND"] == "-DGGML_CUDA=on -DCMAKE_CUDA_ARCHITECTURES=89"


def test_the_monitoring_files_agree_with_the_services(tmp_path):
    services = services_of(CPU, tmp_path)

    def shipped(service, path):
        """Returns the file of this repository that a service finds at `path`."""
        (mount,) = (
            m for m in services[service]["volumes"] if Path(path).is_relative_to(m["target"])
        )
        source = ROOT / Path(mount["source"]).relative_to(tmp_path)
        return source / Path(path).relative_to(mount["target"])

    def read(service, path):
        return yaml.safe_load(shipped(service, path).read_text())

    port = services["gateway"]["ports"][0]["target"]
    assert read("prometheus", "/etc/prometheus/gateways.yml") == [{"targets": [f"gateway:{port}"]}]
    interval = read("prometheus", "/etc/prometheus/prometheus.yml")["global"]["scrape_interval"]
    (source,) = read("grafana", "/etc/grafana/provisioning/datasources/prometheus.yml")[
        "datasources"
    ]
    assert (source["url"], source["jsonData"]["timeInterval"]) == (
        "http://prometheus:9090",
        interval,
    )
    (provider,) = read("grafana", "/etc/grafana/provisioning/dashboards/paceline.yml")["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert shipped("grafana", home) in shipped("grafana", provider["options"]["path"]).iterdir()


def test_redis_is_published_only_under_a_password_of_ones_own(tmp_path):
    files, address = [*CPU, "docker-compose.share.yml"], "REDIS_ADDRESS=192.168.1.20:6379\n"
    with pytest.raises(AssertionError, match="set a password of your own"):
        services_of(files, tmp_path, address)
    (port,) = services_of(files, tmp_path, f"{address}PACELINE_REDIS_PASSWORD=x")["redis"]["ports"]
    assert (port["host_ip"], port["target"]) == ("192.168.1.20", 6379)


class Host:
    """Stands in for Docker: the containers' addresses move to loopback, and volumes to a folder."""

    def __init__(self, services, folder):
        self.services, self.folder = services, folder
        self.redis_port, self.gateway_port = str(free_port()), str(free_port())

    def _moved(self, text):
        text = re.sub("(?<=[/@])redis:", "127.0.0.1:", text).replace("0.0.0.0", "127.0.0.1")
        ports = {"6379": self.redis_port, "8080": self.gateway_port}
        text = re.sub("6379|8080", lambda match: ports[match[0]], text)
        return re.sub("^/(?=cache/|models/)", f"{self.folder}/", text)

    def _variables(self, name):
        return {key: self._moved(text) for key, text in self.services[name]["environment"].items()}

    def start(self, name):
        words = list(map(self._moved, self.services[name]["command"]))
        if name == "redis":
            program = [find_redis_server()]
            words = [*words[1:], "--bind", "127.0.0.1", "--port", self.redis_port]
        else:
            entry = re.search("ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1]
            program = [SCRIPTS / word for word in json.loads(entry)]
        return Process(*words, program=program, cwd=self.folder, variables=self._variables(name))

    def is_healthy(self, name):
        _, program, *words = map(self._moved, self.services[name]["healthcheck"]["test"])
        variables = environment(**self._variables(name))
        done = subprocess.run([SCRIPTS / program, *words], env=variables, capture_output=True)
        return done.returncode == 0


def test_the_services_commands_serve_a_reply_with_workers_that_start_together(tmp_path, cleanup):
    write_checkpoint(tmp_path / "models/tiny")
    settings = "PACELINE_REDIS_PASSWORD='p@ss/w:rd #%41'\nPACELINE_MODEL=/models/tiny:F32\n"
    settings += "COMPOSE_PROFILES=drafter\nDRAFTER_MODEL=/models/tiny:F32\n"
    host = Host(services_of(CPU, tmp_path, settings), tmp_path)

    def start(name):
        process = host.start(name)
        cleanup.callback(process.close)
        return process

    start("redis").wait_for_line("Ready to accept")
    assert not host.is_healthy("gateway")
    assert not host.is_healthy("worker")
    start("gateway").wait_for_line("listening on")
    workers = [start("worker") for _ in range(2)]
    http = httpx2.Client(base_url=f"http://127.0.0.1:{host.gateway_port}", timeout=60)
    for worker in workers:
        worker.wait_for_line("serves tiny")
    wait_for(lambda: len(http.get("/slots").json()) == 8)

    assert host.is_healthy("gateway")
    assert host.is_healthy("worker")
    assert sum("converting" in worker.output for worker in workers) == 1
    assert list((tmp_path / "cache").rglob("model.gguf"))
    assert not host.is_healthy("drafter")
    assert "depends_on" not in host.services["drafter"]  # a spare machine runs nothing else
    start("drafter").wait_for_line("drafting for tiny")
    assert host.is_healthy("drafter")
    reply = http.post(CHAT, json=chat(max_tokens=5, ignore_eos=True)).json()
    assert reply["usage"]["completion_tokens"] == 5


def test_the_variant_for_several_models_lists_them_at_the_published_gateway(tmp_path, cleanup):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/models.toml").write_text("offline = true\n[models.later]\nhf = 'some/one'")
    files = [*CPU, "docker-compose.models.yml"]
    host = Host(services_of(files, tmp_path, "MODELS_CONFIG=/models/models.toml"), tmp_path)
    for name, line in (("redis", "Ready to"), ("gateway", "listening on"), ("worker", "ready at")):
        cleanup.callback((process := host.start(name)).close)
        process.wait_for_line(line)
    assert host.is_healthy("worker")
    http = httpx2.Client(base_url=f"http://127.0.0.1:{host.gateway_port}", timeout=60)
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["later"]
    assert (
        "later could not be loaded: some/one:default is not cached"
        in http.post(CHAT, json=chat()).text
    )
