"""An HTTP client for model hosts, which gives each host only the credentials that are its own."""

import base64
import ipaddress
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import httpx2

from common.errors import SetupError

_TIMEOUT_SECONDS = 30


class Unauthorized(SetupError):
    def __init__(self, message: str, response: httpx2.Response) -> None:
        super().__init__(message)
        self.response = response


class Client:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        """`secrets` maps HOST[:PORT] to a token or USER:PASSWORD."""
        self.authorizations = {host: authorization(secret) for host, secret in secrets.items()}
        self._original_url = httpx2.URL()
        try:
            self._http = httpx2.Client(
                follow_redirects=True,
                timeout=_TIMEOUT_SECONDS,
                headers={"Accept-Encoding": "identity"},
                event_hooks={"request": [self._authorize]},
            )
        except (OSError, ImportError, ValueError) as error:
            raise SetupError(f"SSL_CERT_FILE or a proxy variable cannot be used: {error}") from None

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        self._original_url = httpx2.URL(url)
        with self._http.stream("GET", url, headers=headers) as response:
            yield response

    def _authorize(self, request: httpx2.Request) -> None:
        """Sets the credentials of each request and redirect. No redirect takes them to HTTP."""
        host, is_secure = host_of(request.url), request.url.scheme == "https"
        if self._original_url.scheme == "https" and not is_secure:
            raise SetupError(f"refusing a redirect from HTTPS to plain HTTP at {host}")
        request.headers.pop("Authorization", None)
        if host in self.authorizations and (is_secure or host == host_of(self._original_url)):
            request.headers["Authorization"] = self.authorizations[host]


def authorization(secret: str) -> str:
    """The Authorization header for a token, or for USER:PASSWORD."""
    if ":" in secret:
        return f"Basic {base64.b64encode(secret.encode(errors='surrogateescape')).decode()}"
    return f"Bearer {secret}"


def host_of(url: httpx2.URL) -> str:
    return url.netloc.decode()


def is_loopback(host: str) -> bool:
    name = urlsplit(f"//{host}").hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def refusal(response: httpx2.Response, what: str, owner: str | None = None) -> SetupError:
    """The error for a failed response. `owner` is the host to give credentials for, if another."""
    host, status = host_of(response.url), response.status_code
    message = f"cannot fetch {what}: {host} answered {status}"
    if status in (401, 403):
        message += f"; if it needs credentials, give --model-token {owner or host}=TOKEN"
    return Unauthorized(message, response) if status == 401 else SetupError(message)
