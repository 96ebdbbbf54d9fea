"""RPC servers that cannot be used, and the command that serves."""

import os
import socket
import struct
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from common.errors import SetupError
from tests.support.processes import Process, run_paceline
from tests.support.rpc import RpcServer, connected
from tests.support.settings import settings
from tests.support.waiting import wait_for
from worker.backend.llama import devices, rpc


@pytest.fixture(scope="module")
def server():
    with closing(RpcServer()) as server:
        yield server


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def endpoint_of(bound):
    return "{}:{}".format(*bound.getsockname())


def hello(*version, size=28):
    return struct.pack("<Q", size) + bytes(version).ljust(size, b"\0")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (hello(9, 0, 0), "has version 9.0.0, not version 10.0.2"),
        (hello(10, 0, 3), "has version 10.0.3, not"),  # which llama.cpp would take
        (hello(3, 6, 0, size=3), "has version 3.6.0, not"),
        (b"", "does not speak version 10.0.2"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak"),
    ],
    ids=["major", "patch", "short answer", "hangs up", "http"],
)
def test_a_server_of_another_version_or_protocol_is_refused(listener, answer, expected):
    def answer_once():
        with listener.accept()[0] as connection:
            connection.recv(64)
            connection.sendall(answer)

    threading.Thread(target=answer_once, daemon=True).start()
    with pytest.raises(SetupError, match=f"{endpoint_of(listener)} {expected}") as refusal:
        rpc.connect([endpoint_of(listener)])
    assert "127.0.0.1" not in refusal.value.without_folders()
    assert not rpc.devices()


def test_a_busy_server_is_refused_however_many_wait_and_is_free_afterwards(server, monkeypatch):
    host, port = server.endpoint.split(":")
    with socket.create_connection((host, port)), monkeypatch.context() as patch:
        patch.setattr(rpc, "_ANSWER_SECONDS", 0.2)
        for _ in range(4):  # the later ones find its backlog full
            with pytest.raises(SetupError, match="busy with another client"):
                rpc.connect([server.endpoint])
    with connected([server]):
        assert list(devices.select(["rpc0"])) == ["RPC0"]


def test_a_served_cpu_reports_its_available_memory_not_all_of_it(server):
    with connected([server]):
        assert 0 < devices.free_bytes(["RPC0"])["RPC0"] < psutil.virtual_memory().total


def test_a_server_probes_a_silent_client_within_a_minute(server):
    def ticks_until_probe():
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        timers = (row[5] for row in rows if row[1].endswith(f":{port:04X}"))
        return [int(timer[3:], 16) for timer in timers if timer.startswith("02:")]

    port = int(server.endpoint.split(":")[1])
    with connected([server]):
        assert max(wait_for(ticks_until_probe)) <= 60 * os.sysconf("SC_CLK_TCK")


def test_a_server_stays_taken_while_no_model_is_loaded(server):
    def clients():
        connections = psutil.Process().net_connections("tcp4")
        return [c for c in connections if "{}:{}".format(*c.raddr or (0, 0)) == server.endpoint]

    with connected([server]):
        assert len(clients()) == 1
    assert clients() == []


@pytest.mark.parametrize("command", ["up --port 0 --workers 2", "plan"])
def test_an_absent_server_is_one_line(command, server, tiny_model):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        absent = endpoint_of(unheard)
        flags = ("-m", tiny_model, "--rpc", f"{absent},{server.endpoint}")
        done = run_paceline(*command.split(), *flags)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert f"cannot reach the RPC server {absent}: Connection refused" in line


def test_remote_devices_are_listed(server):
    done = run_paceline("drafter", "--list-devices", "--rpc", server.endpoint)
    assert f"RPC0: {server.endpoint} (" in done.stdout


def test_endpoints_are_read_as_people_write_them():
    given = settings("--rpc Box:1,box:01 --rpc 10.0.0.2:50052").rpc_servers
    assert given == ("box:1", "10.0.0.2:50052")


@pytest.mark.parametrize("text", ["box", "box:0", "box:70000", "[::1]:5", "a:1,,b:2", "a..b:1"])
def test_a_bad_endpoint_is_refused(text):
    with pytest.raises(SetupError, match="--rpc must be HOST:PORT"):
        settings(f"--rpc {text}")


def test_the_gateways_host_does_not_move_the_server_which_warns(tmp_path, cleanup):
    (tmp_path / "settings.toml").write_text('host = "127.0.0.2"\n[rpc-server]\nport = 0\n')
    flags = ("--config", tmp_path / "settings.toml")
    process = Process("rpc-server", *flags, variables={"PACELINE_HOST": "127.0.0.3"})
    cleanup.callback(process.close)
    assert process.wait_for_line(r"listening on ([\d.]+):\d+\n")[1] == "127.0.0.1"
    assert "has no authentication" in process.output


def test_a_taken_port_is_one_line(listener):
    done = run_paceline("rpc-server", "-p", listener.getsockname()[1])
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.endswith("Address already in use")) == (2, True)
