"""The shipped Prometheus config, alerts and dashboards, against a real Prometheus and a fleet."""

import json
import math
import re
import shutil
import subprocess
from contextlib import ExitStack

import httpx2
import pytest
import yaml

from common.broker.up_side import UpBroker
from common.protocol.listing import ListedModel, Listing
from common.protocol.messages import Weights
from paceline.bench.processes import free_port
from tests.support.processes import ROOT, Process, RedisServer, Server, find_program
from tests.support.requests import CHAT, Stream, chat
from tests.support.scripted_worker import ScriptedWorker, start_drafter
from tests.support.waiting import wait_for

CONFIG = ROOT / "grafana/prometheus"
ALERTS = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = [
    (f"{path.stem}: {panel['title']}", panel)
    for path in sorted((ROOT / "grafana/dashboards").glob("*.json"))
    for panel in json.loads(path.read_text())["panels"]
]
QUERIES = [(name, target) for name, panel in PANELS for target in panel["targets"]]


class Prometheus(Process):
    def __init__(self, folder, gateways):
        """Starts Prometheus with the shipped config, changed only in its list of gateways."""
        shutil.copytree(CONFIG, folder, dirs_exist_ok=True)
        targets = [gateway.url.removeprefix("http://") for gateway in gateways]
        (folder / "gateways.yml").write_text(yaml.safe_dump([{"targets": targets}]))
        address = f"127.0.0.1:{free_port()}"
        super().__init__(
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
            program=[find_program("prometheus")],
        )
        self.wait_for_line("ready to receive web requests")
        self.http = httpx2.Client(base_url=f"http://{address}/api/v1")

    def query(self, expression, model="scripted"):
        expression = expression.replace("$model", model).replace("$__rate_interval", "5m")
        answer = self.http.get("/query", params={"query": expression}).json()
        assert answer["status"] == "success", answer
        return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]

    def values(self, expression):
        return [value for _, value in self.query(expression)]


def make_traffic(gateways, workers):
    for gateway in gateways:
        Stream(gateway, chat(max_tokens=9)).finish()
        gateway.http.post(CHAT, json={})
    for worker in workers:
        worker.hold()
    stream = Stream(gateways[0], chat())
    wait_for(lambda: gateways[0].state_of(stream.id) == "running")
    gateways[1].http.post(f"/v1/requests/{stream.id}/stop")
    for worker in workers:
        worker.release()
    stream.finish()


@pytest.fixture(scope="module")
def prometheus(small_model, tmp_path_factory):
    """A Prometheus that has scraped two gateways, two workers and a drafter through traffic."""
    with ExitStack() as stack:

        def start(part):
            stack.callback(part.stop if isinstance(part, ScriptedWorker) else part.close)
            return part

        redis = start(RedisServer())
        gateways = [start(Server("gateway", "--redis-url", redis.url)) for _ in range(2)]
        workers = [start(ScriptedWorker(redis.url, small_model).start())]
        workers[0].broker.weights = Weights("scripted.gguf", "model", "exact")
        start(start_drafter(redis.url, small_model)).wait_for_line("drafting for")
        listed = ListedModel(name="scripted", state="loaded", memory={"CPU": 1})
        listing = Listing(name="up", models=[listed], capacity={"CPU": 2})
        UpBroker(redis.client).exchange(listing, {}, [], seconds=600)
        prometheus = start(Prometheus(tmp_path_factory.mktemp("prometheus"), gateways))
        wait_for(lambda: prometheus.values("paceline_workers") == [1, 1])
        workers.append(start(ScriptedWorker(redis.url, small_model).start()))
        wait_for(lambda: prometheus.values("count(paceline_generation_tokens_total)") == [4])
        wait_for(lambda: prometheus.values("paceline_open_requests") == [0, 0])
        make_traffic(gateways, workers)
        for name, total in (("cancel_latency_seconds_count", 2), ("requests_total", 3)):
            wait_for(lambda n=name, t=total: prometheus.values(f"sum(paceline_{n})") == [t])
        yield prometheus


@pytest.mark.parametrize(("name", "target"), QUERIES, ids=[name for name, _ in QUERIES])
def test_a_dashboard_query_returns_data(prometheus, name, target):
    series = prometheus.query(target["expr"])
    assert series
    for labels, value in series:
        assert math.isfinite(value)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels.keys()


def test_dashboards_and_alerts_name_only_metrics_that_exist(prometheus):
    expressions = " ".join(each["expr"] for each in [*ALERTS, *(target for _, target in QUERIES)])
    scraped = prometheus.http.get("/label/__name__/values").json()["data"]
    assert set(re.findall(r"paceline_\w+", expressions)) <= set(scraped)


def test_the_docs_list_exactly_the_metrics_that_exist(prometheus):
    scraped = prometheus.http.get("/metadata").json()["data"]
    rows = re.findall(
        r"(?m)^\| (`.*?) \| (?:counter|gauge|histogram) ", (ROOT / "docs/monitoring.md").read_text()
    )
    documented = {f"paceline_{name}" for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert documented == set(scraped)


def test_a_second_gateway_doubles_no_figure(prometheus):
    (one, _), _ = prometheus.query("paceline_workers")
    alone = f'instance="{one["instance"]}", model=~'
    shared = {labels["__name__"] for labels, _ in prometheus.query('{job="paceline-fleet"}')}
    compared = 0
    for name, target in QUERIES:
        expression = target["expr"]
        if shared & set(re.findall(r"paceline_\w+", expression)):
            # The gateways are scraped at different moments, so their rates differ a little.
            expression = re.sub(r"rate\((.*?)\[.*?\]\)", r"(\1)", expression)
            both, single = (
                sorted(prometheus.values(text))
                for text in (expression, expression.replace("model=~", alone))
            )
            assert both == pytest.approx(single), name
            compared += 1
    assert compared > 30
    assert prometheus.values(dict(QUERIES)["fleet: Workers"]["expr"]) == [2]


def test_the_alerts_load_and_a_healthy_fleet_raises_none(prometheus):
    (group,) = prometheus.http.get("/rules").json()["data"]["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in ALERTS]
    assert [rule["alert"] for rule in ALERTS if prometheus.query(rule["expr"])] == []


def test_each_alert_passes_its_promtool_test():
    command = [find_program("promtool"), "test", "rules", "alerts.test.yml"]
    done = subprocess.run(command, cwd=CONFIG, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = yaml.safe_load((CONFIG / "alerts.test.yml").read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert fired == {rule["alert"] for rule in ALERTS}
