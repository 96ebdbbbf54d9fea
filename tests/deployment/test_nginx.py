"""A gateway behind nginx, with nothing but `proxy_pass` and a short read timeout."""

import time

import openai

from paceline.bench.processes import free_port
from tests.support.processes import Process, Server, find_program
from tests.support.requests import Stream, chat, user
from tests.support.scripted_worker import ScriptedWorker
from tests.support.waiting import wait_for

CONFIG = """daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; proxy_read_timeout 2s; }} }}
}}"""


def test_a_queued_request_survives_arrives_in_pieces_and_can_leave(
    redis_server, small_model, tmp_path, cleanup
):
    gateway = Server("gateway", "--redis-url", redis_server.url, "--sse-keep-alive", "0.2")
    cleanup.callback(gateway.close)
    worker = ScriptedWorker(redis_server.url, small_model, slots=1).start()
    cleanup.callback(worker.stop)
    gateway.wait_for_workers(1)
    port = free_port()
    (tmp_path / "nginx.conf").write_text(CONFIG.format(port=port, url=gateway.url))
    nginx = Process(
        "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr", program=[find_program("nginx")]
    )
    cleanup.callback(nginx.close)
    wait_for((tmp_path / "nginx.pid").exists)

    worker.say("One two three four five six seven eight nine ten.")
    worker.hold()
    ahead = Stream(gateway, chat(max_tokens=1))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    stream = client.chat.completions.create(model="", messages=user("Hi"), stream=True)
    request_id = stream.response.headers["X-Request-Id"]
    time.sleep(3)  # past the read timeout
    assert gateway.state_of(request_id) == "queued"
    worker.allow()
    assert ahead.finish().is_done
    for piece in ("One", " two three four five"):
        worker.allow()
        assert next(stream).choices[0].delta.content == piece
    stream.close()
    worker.wait_for_cancel(request_id)
