"""`paceline up` is replaced under load, as docs/upgrading.md says to, and no request fails."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2

from paceline.bench.processes import free_port
from tests.support.processes import ROOT, Process, Server, find_program
from tests.support.requests import CHAT, Stream, chat
from tests.support.waiting import DEADLINE_SECONDS, wait_for

CLIENTS = 3
DOCUMENTED = re.search(r"(?s)```nginx\n(upstream.*?)```", (ROOT / "docs/upgrading.md").read_text())
CONFIG = """daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    %s
}"""


def test_up_is_replaced_with_no_failed_request(redis_server, tiny_model, tmp_path, cleanup):
    ports = {documented: str(free_port()) for documented in ("8080", "8081", "8082")}
    site = re.sub(r"808\d", lambda match: ports[match[0]], DOCUMENTED[1])
    (tmp_path / "nginx.conf").write_text(CONFIG % site)
    options = ("-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")
    cleanup.callback(Process(*options, program=[find_program("nginx")]).close)
    wait_for((tmp_path / "nginx.pid").exists)

    def up(port):
        options = ("-m", tiny_model, "-t", "1", "--redis-url", redis_server.url)
        server = Server("up", *options, "--port", ports[port])
        cleanup.callback(server.close)
        return server

    old, is_done, whole = up("8081"), threading.Event(), []

    def keep_asking():
        body = chat(max_tokens=20, ignore_eos=True, stream=True)
        with httpx2.Client(timeout=DEADLINE_SECONDS, trust_env=False) as http:
            while not is_done.wait(0.05):  # the pause leaves the cores to the new worker
                text = http.post(f"http://127.0.0.1:{ports['8080']}{CHAT}", json=body).text
                whole.append('"length"' in text and text.endswith("data: [DONE]\n\n"))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(CLIENTS)]
        try:
            wait_for(lambda: whole)
            up("8082")
            open_stream = Stream(old, chat(max_tokens=400, ignore_eos=True))
            old.process.terminate()
            assert open_stream.finish().finish_reason == "length"
            assert old.process.wait(DEADLINE_SECONDS) == 0
            enough = len(whole) + 4 * CLIENTS
            wait_for(lambda: len(whole) > enough)
        finally:
            is_done.set()
    assert [client.exception() for client in clients] == [None] * CLIENTS
    print(f"{len(whole)} requests, {whole.count(False)} failed")
    assert all(whole)
    assert "got SIGTERM: stopping once open replies end" in old.output


def test_sighup_ends_up_with_a_word_and_after_its_open_replies(tiny_model, cleanup):
    # A run under nohup would pass an ignored SIGHUP on to its children.
    cleanup.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL))
    server = Server("up", "-m", tiny_model, "-t", "1")
    cleanup.callback(server.close)
    stream = Stream(server, chat(max_tokens=400, ignore_eos=True))
    server.process.send_signal(signal.SIGHUP)
    assert stream.finish().finish_reason == "length"
    assert server.process.wait(DEADLINE_SECONDS) == 0
    assert "up: got SIGHUP: stopping" in server.output
