"""A client that retries and resumes, at any gateway, until its reply has ended."""

import asyncio
import json
from contextlib import suppress

import httpx2

from tests.chaos.model import STOPS

# A frozen gateway sends no keep-alive, and its clients move on after this long.
SILENCE_SECONDS = 4
_RETRY_SECONDS = 0.1


class Client:
    def __init__(self, case, http, urls, rng):
        self.case = case
        self.texts = [""] * len(case.texts)
        self.ending = None  # the last choice's finish reason, an error, "left" or "hung up"
        self._reasons = [None] * len(case.texts)
        self.resumes = self.refusals = 0
        self._http, self._urls, self._rng = http, urls, rng
        self._chunks = 0
        self._last_event_id = "0"
        self._is_accepted = False  # by the fleet, so the next try resumes it
        self._stopping = None

    @property
    def is_correct(self):
        may_be_cut = self.ending in ("left", "hung up")
        for text, expected, reason in zip(self.texts, self.case.texts, self._reasons, strict=True):
            if reason in ("stop", "length"):
                is_right = text == expected
            else:
                # Stop flushes the text that was held back, which may begin a stop string.
                is_prefix = any((expected + stop[:-1]).startswith(text) for stop in STOPS)
                is_right = is_prefix and (may_be_cut or (reason == "abort" and self._stopping))
            if not is_right:
                return False
        return True

    async def run(self):
        if self.case.action == "hang up":
            await self._hang_up()
        while self.ending is None:
            with suppress(httpx2.TransportError):
                async with self._open() as response:
                    await self._handle(response)
            if self.ending is None:
                await asyncio.sleep(_RETRY_SECONDS)
        if self._stopping:
            await self._stopping

    async def _hang_up(self):
        """Sends the request, and closes the connection while the gateway is still queueing it."""
        body, url = json.dumps(self.case.body).encode(), httpx2.URL(self._url(""))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.host}:{url.port}\r\n"
        with suppress(OSError):
            _, writer = await asyncio.open_connection(url.host, url.port)
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            await asyncio.sleep(self._rng.uniform(0, 0.02))
            writer.close()
        self.ending = "hung up"

    def _url(self, path):
        return self._rng.choice(self._urls) + path

    def _open(self):
        if not self._is_accepted:
            return self._http.stream("POST", self._url("/v1/completions"), json=self.case.body)
        url = self._url(f"/v1/requests/{self.case.id}/events")
        return self._http.stream("GET", url, headers={"Last-Event-ID": self._last_event_id})

    async def _handle(self, response):
        if response.status_code == 200:
            self.resumes += self._is_accepted
            self._is_accepted = True
            return await self._read(response)
        error = json.loads(await response.aread())["error"]
        if error["code"] == "request_id_in_use":  # an earlier try's response was lost
            self._is_accepted = True
        elif response.status_code == 404 and not self._chunks:  # it never reached the queue
            self._is_accepted = False
        elif "maxmemory" in error["message"]:
            self.refusals += 1
        elif error["code"] not in ("gateway_shutdown", "no_worker", "request_lost") or self._chunks:
            self._fail(error)
        return None

    async def _read(self, response):
        pending = b""
        async for data in response.aiter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    self._add(json.loads(line[6:]))
                if self.ending == "left":
                    return

    def _add(self, chunk):
        if "error" in chunk:
            return self._fail(chunk["error"])
        (choice,) = chunk["choices"]
        self.texts[choice["index"]] += choice["text"]
        self._reasons[choice["index"]] = choice["finish_reason"]
        self.ending = choice["finish_reason"] if all(self._reasons) else None
        self._last_event_id = chunk["event_id"]
        self._chunks += 1
        if self._chunks == self.case.chunks_before_cancel and self.ending is None:
            if self.case.action == "stop":
                self._stopping = asyncio.create_task(self._stop())
            elif self.case.action == "leave":
                self.ending = "left"
        return None

    def _fail(self, error):
        if error["code"] != "gateway_shutdown":
            self.ending = error

    async def _stop(self):
        while self.ending is None:
            with suppress(httpx2.TransportError):
                url = self._url(f"/v1/requests/{self.case.id}/stop")
                if (await self._http.post(url)).is_success:
                    return
            await asyncio.sleep(_RETRY_SECONDS)
