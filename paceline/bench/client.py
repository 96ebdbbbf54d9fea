"""Streams one reply from a server and times it at the client, which works for any server."""

import json
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httpx2

from common.errors import SetupError
from paceline.settings.values import base_url

_TIMEOUT_SECONDS = 900


class Refused(SetupError):
    """The server found fault with the request itself."""


@dataclass
class Sample:
    """The timing of one reply."""

    sent_at: float
    ended_at: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of each piece of text
    text: str = ""
    tokens: int | None = None
    proposed: int = 0
    accepted: int = 0

    @property
    def first_token_seconds(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended_at) - self.sent_at

    @property
    def seconds(self) -> float:
        return self.ended_at - self.sent_at

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class Server:
    def __init__(
        self, argument: str, model: str | None, key: str | None = None, *, uses_proxies: bool = True
    ) -> None:
        name, separator, url = argument.partition("=")
        if not separator or "/" in name:
            name = url = argument
        self.name = name
        url = base_url(url)
        try:
            self._http = httpx2.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=_TIMEOUT_SECONDS,
                trust_env=uses_proxies,
                # A server may close a connection that idles while the others have their turn.
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            )
            self._model = model or self._first_model()
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise SetupError(f"cannot reach {url}: {error}") from None

    def _first_model(self) -> str:
        try:
            return str(self._http.get("/v1/models", timeout=10).json()["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            return "default"

    def time_reply(self, body: dict[str, Any]) -> Sample:
        body = body | {
            "model": self._model,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sample = Sample(time.perf_counter())
        try:
            with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
                if response.is_error:
                    detail = response.read().decode(errors="replace")[:300]
                    kind = Refused if response.status_code in (400, 413, 422) else SetupError
                    raise kind(f"{self.name} answered {response.status_code}: {detail}")
                self._read_stream(response, sample)
        except (httpx2.HTTPError, ValueError) as error:
            raise SetupError(f"{self.name} failed mid-request: {error}") from None
        sample.ended_at = time.perf_counter()
        if sample.tokens is None:
            raise SetupError(f"{self.name} sent no usage, so its tokens cannot be counted")
        return sample

    def _read_stream(self, response: httpx2.Response, sample: Sample) -> None:
        # Split as bytes: `iter_lines` would also split at a U+2028 in a reply.
        pending = b""
        for data in response.iter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    self._read_chunk(json.loads(line[5:]), sample)

    def _read_chunk(self, chunk: dict[str, Any], sample: Sample) -> None:
        if "error" in chunk:
            kind = Refused if "invalid_request_error" in str(chunk["error"]) else SetupError
            raise kind(f"{self.name} reported an error: {chunk['error']}")
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            if delta.get("content") or delta.get("reasoning_content"):
                sample.arrivals.append(time.perf_counter())
                sample.text += delta.get("content") or ""
        if usage := chunk.get("usage"):
            sample.tokens = usage["completion_tokens"]
        if timings := chunk.get("timings"):
            sample.proposed = timings.get("draft_n", 0)
            sample.accepted = timings.get("draft_n_accepted", 0)
