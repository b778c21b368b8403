"""Whom a service with no API key answers: programs on its own machine, and no web page but its own."""

import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.router.accounts import Key
from deployments.settings import Settings
from serve_app.api.auth import let_in
from serve_app.api.core.errors import ApiError
from serve_app.api.errors import route_of
from serve_app.api.keyring import KEY_VARIABLE

HOW_TO_OPEN = (
    f"To let others in, start it with a key in {KEY_VARIABLE} or --api-key-file; "
    "or, if something else decides who may reach it, with --no-auth (`no_auth: true` in `args`)"
)

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class RefuseStrangers:
    def __init__(self, app: ASGIApp, settings: Settings, open_paths: set[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._is_open_to_all = settings.no_auth
        self._origins = set(settings.cors_origins)
        self._own_names = {"localhost", socket.gethostname().lower()}
        if settings.listen:
            self._own_names.add(settings.listen.host.lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            stranger = self._check_machine(scope, headers)
            refusal = (None if self._is_open_to_all else stranger) or self._check_page(headers)
            if not refusal:
                key = Key("anonymous", admin=not stranger and "origin" not in headers)
                let_in(scope, b"", key)  # with no keys to tell clients apart, all share one cache
            elif route_of(scope) not in self._open_paths:
                raise refusal
        await self._app(scope, receive, send)

    def _check_machine(self, scope: Scope, headers: Headers) -> ApiError | None:
        client, server = ((scope.get(end) or [""])[0] for end in ("client", "server"))
        if any(name in headers for name in _PROXY_HEADERS):
            cause = "came through a proxy"
        elif not _is_own_address(client, server):
            cause = "came from another machine, or from outside its container"
        # Another site can point its own name at this machine, and its pages would then pass for ours.
        elif not self._is_own_host(headers.get("host", "localhost"), server):
            cause = f"was addressed to {headers['host'][:200]!r}"
        else:
            return None
        message = f"this service has no API key, so it answers only its own machine, and this request {cause}"
        return ApiError(403, f"{message}. {HOW_TO_OPEN}", code="local_only")

    def _check_page(self, headers: Headers) -> ApiError | None:
        """CORS keeps a page from reading a reply, but a browser still sends its POST of plain text."""
        origin = headers.get("origin", "").lower()
        is_own_page = origin.partition("://")[2] == headers.get("host", "").lower()
        if not origin or is_own_page or self._origins & {origin, "*"}:
            return None
        message = (
            f"this service has no API key, so it does not answer pages from {origin[:200]!r}. "
            "To let that page in, start it with that address in --cors-origins (`cors_origins` in `args`)"
        )
        return ApiError(403, message, code="origin_not_allowed")

    def _is_own_host(self, host: str, server: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        except ValueError:
            return False
        return name in self._own_names or name.endswith(".localhost") or _is_own_address(name, server)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _is_own_address(text: str, server: str) -> bool:
    """A connection from this machine to one of its other addresses has that address at both ends."""
    address = _address(text)
    return bool(address and (address.is_loopback or address.is_unspecified or address == _address(server)))


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None
