"""Chat request bodies, and readers for their streams."""

import json
import socket
import uuid
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"


def new_id():
    return str(uuid.uuid4())


def user(text):
    return [{"role": "user", "content": text}]


def chat(text="Hi", **fields):
    return {"messages": user(text), "temperature": 0} | fields


class Stream:
    """A streaming request that is queued by the time this returns."""

    def __init__(self, server, body, headers=None):
        body = body | {"stream": True}
        self._open(server, server.http.build_request("POST", CHAT, json=body, headers=headers))

    def _open(self, server, request):
        self.response = server.http.send(request, stream=True)
        assert self.response.status_code == 200, self.response.read()
        self.id = self.response.headers["X-Request-Id"]
        self.chunks = []
        self.is_done = False
        self._lines = self.response.iter_lines()

    def read_chunk(self):
        for line in self._lines:
            if line == "data: [DONE]":
                self.is_done = True
            elif line.startswith("data: "):
                self.chunks.append(json.loads(line[6:]))
                return True
        return False

    def finish(self):
        while self.read_chunk():
            pass
        return self

    @property
    def _choices(self):
        return [choice for chunk in self.chunks for choice in chunk.get("choices", [])]

    @property
    def text(self):
        return "".join(choice["delta"].get("content", "") for choice in self._choices)

    @property
    def finish_reason(self):
        return self._choices[-1]["finish_reason"]

    @property
    def error(self):
        return self.chunks[-1]["error"]


class Resumed(Stream):
    def __init__(self, server, request_id, after=None):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        path = f"/v1/requests/{request_id}/events"
        self._open(server, server.http.build_request("GET", path, headers=headers))


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def send_on_raw_socket(server, body):
    address = urlsplit(server.url)
    data = json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection
