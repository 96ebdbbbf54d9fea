"""`paceline bench`: workloads and figures."""

import argparse
import json

import pytest

from common.errors import SetupError
from paceline.bench import command
from paceline.bench.client import Sample
from paceline.bench.figures import Round, paired_ratio, summarize
from paceline.bench.workload import read_workload
from paceline.settings import flags
from paceline.settings.clients import BenchSettings
from tests.support.processes import Server, run_paceline
from tests.support.requests import user
from tests.support.scripted_worker import ScriptedWorker


def test_figures_come_from_the_clients_times():
    samples = [
        Sample(0.0, 4.0, [1.0, 2.0, 4.0], tokens=7, proposed=8, accepted=4),
        Sample(1.0, 5.0, [4.0, 5.0], tokens=3, proposed=2, accepted=2),
    ]
    (figures,) = summarize({"s": [Round(samples)]})
    assert (figures.decode_tps, figures.total_tps) == ((6 + 2) / (3 + 1), 10 / 5)
    assert (figures.median_ttft_s, figures.longest_gap_s, figures.acceptance) == (2.0, 2.0, 0.6)


def test_a_quicker_prefill_shows_in_the_first_token_and_not_in_decoding():
    def turn(first_token_at, end):
        return [Round([Sample(0.0, end, [first_token_at, end], tokens=9)])]

    _, early, quick = summarize({"plain": turn(4, 12), "early": turn(1, 9), "quick": turn(4, 8)})
    assert (early.decode_tps, quick.decode_tps) == (1, 2)
    assert {name: r.value for name, r in quick.decode_ratios.items()} == {"plain": 2, "early": 2}
    assert {name: r.value for name, r in quick.ttft_ratios.items()} == {"plain": 1, "early": 0.25}


def test_a_drift_that_both_servers_share_does_not_widen_the_ratio():
    theirs = [(100, seconds) for seconds in (1, 5, 2, 9)]
    steady = paired_ratio([(100, seconds / 2) for _, seconds in theirs], theirs)
    assert (steady.low, steady.value, steady.high) == pytest.approx((2, 2, 2))
    noisy = paired_ratio([(100, 2)] * 4, theirs)
    assert noisy.low < 1.5 < noisy.value < 3 < noisy.high


def test_servers_take_turns_in_rotating_order(monkeypatch, capsys):
    turns = []

    class Recorder:
        def __init__(self, name, model, key):
            self.name = name

        def time_reply(self, body):
            turns.append(f"{self.name}{body['seed']}")
            return Sample(0.0, 2.0, [1.0], tokens=5)

    monkeypatch.setattr(command, "Server", Recorder)
    none_given = argparse.Namespace(**dict.fromkeys(flags.flags_of(BenchSettings)))
    command.run_bench(
        list("abc"), flags.resolve(BenchSettings, none_given, {"PACELINE_REQUESTS": "3"})
    )
    assert " ".join(turns[3:]) == "a0 b0 c0 b1 c1 a1 c2 a2 b2"
    assert "1.00 to 1.00" in capsys.readouterr().out


@pytest.mark.parametrize("is_warm", [False, True])
def test_no_prompt_meets_its_own_earlier_reply(monkeypatch, is_warm):
    bodies = []

    class Recorder:
        def __init__(self, name, model, key):
            self.name = name

        def time_reply(self, body):
            bodies.append(body)
            return Sample(0.0, 2.0, [1.0], tokens=5)

    monkeypatch.setattr(command, "Server", Recorder)
    none_given = argparse.Namespace(**dict.fromkeys(flags.flags_of(BenchSettings)))
    variables = {"PACELINE_REQUESTS": "16", "PACELINE_WARM": str(is_warm)}
    for _ in range(2):
        command.run_bench(["a"], flags.resolve(BenchSettings, none_given, variables))
    cached = [
        (body["cache_salt"], str(body["messages"])) for body in bodies if body["cache_prompt"]
    ]
    assert len(set(cached)) == len(cached) == (32 if is_warm else 0)
    assert len({salt for salt, _ in cached}) == (4 if is_warm else 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workload_may_come_from_any_editor(tmp_path, encoding):
    lines = [{"messages": user("é\u2028")}, {"prompt": "two"}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "w.jsonl").write_bytes(text.encode(encoding))
    assert read_workload(tmp_path / "w.jsonl") == [
        {"messages": user(t)} for t in ("é\u2028", "two")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no prompts"), ('{"prompt": "a"}\n{', "line 2 is not"), ("{}", "line 1 has neither")],
)
def test_a_bad_workload_names_its_line(tmp_path, text, message):
    (tmp_path / "w.jsonl").write_text(text)
    with pytest.raises(SetupError, match=message):
        read_workload(tmp_path / "w.jsonl")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [{"content": "a"}]}', "role"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "must be one of"),
        ('{"messages": [{"role": "user", "content": 5}]}', "content"),
        ('{"prompt": "a", "response_format": "json"}', "response_format"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"prompt": "a", "response_format": {"x": NaN}}', "JSON"),
    ],
)
def test_a_line_that_no_server_would_take_is_refused_before_any_request(tmp_path, line, cause):
    (tmp_path / "w.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}')
    with pytest.raises(SetupError, match=f"line 3.*{cause}"):
        read_workload(tmp_path / "w.jsonl")


def test_a_line_that_only_the_server_refuses_is_named(redis_server, small_model, tmp_path, cleanup):
    gateway = Server("gateway", "--redis-url", redis_server.url)
    cleanup.callback(gateway.close)
    cleanup.callback(ScriptedWorker(redis_server.url, small_model).start().stop)
    gateway.wait_for_workers(1)
    (tmp_path / "w.jsonl").write_text(json.dumps({"prompt": "word " * 3000}))
    done = run_paceline("bench", gateway.url, "--workload", tmp_path / "w.jsonl")
    assert done.returncode == 2
    assert "w.jsonl, line 1 was refused" in done.stderr
    assert "context_length_exceeded" in done.stderr
