"""Lets in the requests that have an API key."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.router.accounts import Key
from serve_app.api.core.errors import ApiError
from serve_app.api.errors import route_of
from serve_app.api.keyring import Keyring

_NO_KEY = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key`"


def let_in(scope: Scope, client: bytes, key: Key) -> None:
    """Requests share cached prefixes only if their `client` is equal."""
    scope["state"] |= {"client": client, "key": key}
    scope["state"]["record"].key_name = key.name


class RequireKey:
    def __init__(self, app: ASGIApp, keyring: Keyring, open_paths: set[str]) -> None:
        self._app = app
        self._keyring = keyring
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._keyring.refresh()
            if found := self._identify(Headers(scope=scope)):
                let_in(scope, *found)
            elif route_of(scope) not in self._open_paths:
                raise ApiError(401, _NO_KEY, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
        await self._app(scope, receive, send)

    def _identify(self, headers: Headers) -> tuple[bytes, Key] | None:
        """Anthropic's clients may send both headers, of which only one is meant for us."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for secret in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if found := self._keyring.find(secret.strip()):
                return found
        return None
