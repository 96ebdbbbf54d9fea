"""`paceline check` on tiny models: as a command, and that each of its checks can fail."""

import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from paceline.bench.processes import free_port
from paceline.check.findings import check_logits, check_memory, check_placement, probe
from paceline.check.race import Workload, race
from paceline.check.random_models import FIRST_WORD, SHAPES, words, write_model
from paceline.check.results import Inspection, Report
from paceline.check.tables import show
from paceline.settings.build_worker_config import worker_config
from tests.support.machines import H100, Machine
from tests.support.processes import run_paceline
from tests.support.rpc import endpoints, rpc_servers
from tests.support.settings import settings
from worker.backend.llama.model import LlamaModel
from worker.backend.llama.unused_gpus import describe_unused_gpus
from worker.backend.memory_plan import MIB
from worker.backend.protocol import Span

pytestmark = pytest.mark.model
TARGET, DRAFT = SHAPES["tiny"]


def config_of(folder, shape, accuracy=1.0, flags=""):
    write_model(folder / "model.gguf", shape, accuracy)
    return worker_config(settings(f"-m {folder}/model.gguf -c 2048 -t 1 {flags}"), folder).target


@pytest.mark.parametrize(("shape", "accuracy"), [(TARGET, 1.0), (DRAFT, 0.7), (DRAFT, 0.0)])
def test_a_random_model_names_the_next_word_as_often_as_asked(tmp_path, shape, accuracy):
    listed = np.arange(FIRST_WORD, FIRST_WORD + 513)
    with closing(LlamaModel(config_of(tmp_path, shape, accuracy))) as model:
        spans = [Span(0, at, listed[at : at + 64].tolist(), 64) for at in range(0, 512, 64)]
        picks = np.concatenate([model.decode([span]).argmax(1) for span in spans])
    assert np.mean(picks == listed[1:]) == pytest.approx(accuracy, abs=0.06 * (accuracy < 1))


def test_wrong_logits_and_a_rollback_that_keeps_the_draft_are_found(tmp_path, monkeypatch):
    with closing(LlamaModel(config_of(tmp_path, TARGET))) as model:
        right, wrong = probe(model), probe(model, with_draft=True, rolls_back=False)
        assert [each.has_passed for each in check_logits(model, right)] == [True, True]
        assert [each.has_passed for each in check_logits(model, wrong)] == [False, True]

        def truncate_badly(sequence, length, truncate=model.memory.truncate):
            truncate(sequence, 0)
            if length:
                model.decode([Span(0, 0, [FIRST_WORD + 50] * length, 0)])

        monkeypatch.setattr(model.memory, "truncate", truncate_badly)
        assert [each.has_passed for each in check_logits(model, right)] == [True, False]


def sizes(device, mib):
    return {"target": {device: np.array([0, mib, 0, 0, 0]) * MIB}}


@pytest.mark.parametrize(
    ("allocated", "taken", "has_passed"),
    [(1000, 1400, True), (1100, 1400, False), (900, 1400, False), (1000, 2100, False)],
)
def test_a_plan_must_match_the_buffers_and_cover_what_the_gpu_lost(allocated, taken, has_passed):
    plan = SimpleNamespace(sizes=sizes("CUDA0", 1000), needed={"CUDA0": 2024 * MIB})
    [finding] = check_memory(plan, sizes("CUDA0", allocated), {"CUDA0": taken * MIB})
    assert finding.has_passed == has_passed


def test_weights_on_the_wrong_device_and_an_unused_gpu_fail_placement(tmp_path, monkeypatch):
    plan = SimpleNamespace(sizes=sizes("CUDA0", 1000))
    assert check_placement(plan, sizes("CUDA0", 1000), None).has_passed
    assert not check_placement(plan, sizes("CPU", 1000), None).has_passed

    machine = Machine(tmp_path)
    machine.nvidia(H100)
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.setattr("worker.backend.llama.devices.gpus", dict)
    unused = describe_unused_gpus(config_of(tmp_path, DRAFT))
    assert "IS NOT USED: NVIDIA H100" in unused
    assert not check_placement(plan, sizes("CUDA0", 1000), unused).has_passed
    assert describe_unused_gpus(config_of(tmp_path, DRAFT, 1.0, "-dev none")) is None


@pytest.mark.timeout(600)
def test_the_command_checks_remote_devices_and_leaves_nothing_behind(tmp_path):
    with rpc_servers(2) as servers:
        done = run_paceline(
            *("check", "--size", "tiny", "--max-tokens", 8, "--seconds", 0, "--json", "-t", 1),
            *("--rpc", endpoints(servers), "-dev", "RPC0", "-devd", "RPC1"),
            PACELINE_CACHE_DIR=str(tmp_path),
            PACELINE_REDIS_URL="unix:///a/fleet/that/must/be/left/alone",
            http_proxy=f"http://127.0.0.1:{free_port()}",
            no_proxy="",
        )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    inspection, timed = report["inspection"], report["race"]
    details = {each["name"]: each["detail"] for each in inspection["findings"]}
    assert details.keys() >= {"logits", "rollback", "plan, CPU", "plan, RPC0", "plan, RPC1"}
    assert details["placement"].endswith("RPC0; the draft's weights: CPU, RPC1")
    assert all("8" in curve for curve in inspection["pass_seconds"].values())
    assert [step["slots"] for step in inspection["steps"]] == [1, 8, 32]
    assert all(0 < step["host_seconds"] < step["seconds"] for step in inspection["steps"])
    ours = [(s["drafts"], s["slots"]) for s in timed["speeds"] if s["server"] == "Paceline"]
    assert ours == [(drafts, slots) for drafts in (False, True) for slots in (1, 8, 32)]
    assert timed["stop_seconds"]
    assert not list(tmp_path.iterdir())


def test_servers_that_fail_are_findings_and_the_report_is_kept(tmp_path, monkeypatch, capsys):
    broken = Machine(tmp_path).program("server", "echo CUDA error: out of memory; exit 1")
    monkeypatch.setattr("paceline.check.race.PACELINE", [str(broken)])
    result = race([], tmp_path / "draft.gguf", broken, Workload(words(TARGET), 8, 0))
    assert [finding.has_passed for finding in result.findings] == [False] * 4
    show(
        Report(1, "tiny", 0.7, Inspection(["a GPU"], [], {"target": {1: 0.125}}, None, []), result)
    )
    out, err = capsys.readouterr()
    assert (out.count("FAILED"), err.count("CUDA error: out of memory")) == (4, 4)
    assert "125.0" in out


def test_a_llama_server_that_is_no_program_is_refused_at_once(tmp_path):
    done = run_paceline("check", "--llama-server", tmp_path)
    assert (done.returncode, done.stderr) == (
        2,
        f"paceline: --llama-server {tmp_path} is not a program\n",
    )
