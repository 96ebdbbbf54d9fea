"""Decides who may use a route: by API key, or with none, by the site that a request comes from."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from common.errors import RequestError
from gateway.auth.keys import Caller, KeyRing, digest_of
from gateway.config import Access

_OPEN_PATHS = ("/", "/health", "/v1/health", "/livez", "/page", "/openapi.json")


@dataclass
class Guard:
    """ASGI middleware. For every path that is not open, it sets `request.user` to the `Caller`."""

    app: ASGIApp
    access: Access
    keys: KeyRing
    is_loopback: bool
    refuse: Callable[[Request, Exception], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in _OPEN_PATHS and not path.startswith("/page/"):
            try:
                scope["user"] = self._admit(path, Headers(scope=scope))
            except RequestError as error:
                response = await self.refuse(Request(scope), error)
                return await response(scope, receive, send)
        return await self.app(scope, receive, send)

    def _admit(self, path: str, headers: Headers) -> Caller:
        secrets = _secrets(headers)
        if self.access.metrics_key and path.startswith("/metrics"):
            wanted = digest_of(self.access.metrics_key.encode())
            if not any(hmac.compare_digest(digest_of(each), wanted) for each in secrets):
                raise _unauthorized("the metrics key", bool(secrets))
        elif self.keys.is_required:
            if caller := next(filter(None, map(self.keys.find, secrets)), None):
                return caller
            raise _unauthorized("an API key", bool(secrets))
        elif self.is_loopback or self.access.allowed_hosts:
            self._check_site(headers)
        return Caller()

    def _check_site(self, headers: Headers) -> None:
        """Refuses requests from other sites' pages. Origin reveals such a page, unless its name was
        pointed at this machine (DNS rebinding), and then Host does."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _host_name(f"//{host}")
        if not (_is_local_name(name) or {name, "*"} & set(self.access.allowed_hosts)):
            raise _forbidden(f"the host {name[:200]!r}", "--allowed-hosts")
        if origin is None or {origin, "*"} & set(self.access.cors_origins):
            return
        scheme, _, site = origin.lower().partition("://")
        # Extensions and desktop apps have schemes of their own. Any page can make itself "null".
        is_page = scheme in ("http", "https", "null")
        # A proxy may have replaced the Host.
        is_own = site == host or headers.get("sec-fetch-site") == "same-origin"
        if is_page and not (is_own or _host_name(origin) in self.access.allowed_hosts):
            raise _forbidden(f"pages of {origin[:200]!r}", "--cors-origins")


def _secrets(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [offer.strip().encode("latin-1") for offer in offers if offer.strip()]


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_local_name(name: str) -> bool:
    """Whether a host is an address or a local name, which DNS cannot rebind."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", "host.docker.internal") or name.endswith(".localhost")
    return True


def _unauthorized(wanted: str, was_offered: bool) -> RequestError:
    problem = "The key is not valid." if was_offered else "No key was sent."
    message = f"{problem} Send {wanted} as `Authorization: Bearer KEY`."
    return RequestError(message, status=401, code="invalid_api_key")


def _forbidden(whom: str, flag: str) -> RequestError:
    message = f"This gateway has no API key, and so does not serve {whom}. See {flag}."
    return RequestError(message, status=403, code="foreign_site")
