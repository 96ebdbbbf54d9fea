"""A web server on loopback that hands out files, with the faults that real ones have."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit


class ReceivedRequest(NamedTuple):
    method: str
    path: str
    start: int
    authorization: str | None
    query: dict[str, str]


class FileHost(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.files, self.redirects, self.headers, self.requests = {}, {}, {}, []
        self.authorization = None  # the header that a request must have, unless its path is open
        self.open_paths = []
        self.cut_after = None  # each body ends after so many bytes
        self.ignores_ranges = False
        self.has_tags = True
        self.may_finish = threading.Event()  # while it is clear, a body stops halfway
        self.may_finish.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.may_finish.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignores errors, such as the broken pipe that a killed client leaves."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, path = self.server, self.path.partition("?")[0]
        query = dict(parse_qsl(urlsplit(self.path).query))
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        host.requests.append(
            ReceivedRequest(self.command, path, start, self.headers["Authorization"], query)
        )
        is_open = path in host.open_paths
        if not is_open and host.authorization not in (None, self.headers["Authorization"]):
            self._answer(401, {})
        elif path in host.redirects:
            self._answer(302, {"Location": host.redirects[path]})
        elif path in host.files:
            self._send(host.files[path], 0 if host.ignores_ranges else start)
        else:
            self._answer(404, {})

    do_HEAD = do_GET

    def _send(self, data, start):
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        headers = {"ETag": tag} if self.server.has_tags else {}
        if not start or self.headers.get("If-Range", tag) != tag:
            self._answer(200, headers, data)
        elif start >= len(data):
            self._answer(416, headers | {"Content-Range": f"bytes */{len(data)}"})
        else:
            span = f"bytes {start}-{len(data) - 1}/{len(data)}"
            self._answer(206, headers | {"Content-Range": span}, data[start:])

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)} | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            body = body[: self.server.cut_after]
            self.wfile.write(body[: len(body) // 2])
            self.server.may_finish.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
