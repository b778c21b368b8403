"""API keys."""

import hashlib
import hmac
import os
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.settings import Settings
from serve_app.api.core.errors import ApiError
from serve_app.api.errors import error_response, route_of
from serve_app.text_files import read_text

KEY_VARIABLE = "GEMMA_SERVE_API_KEY"


def read_keys(settings: Settings) -> list[str]:
    """A source that was named but holds no key is an error: the service must not come up open by mistake."""
    sources = {}
    if path := settings.api_key_file:
        try:
            sources[str(path)] = read_text(path)
        except (OSError, UnicodeError) as error:
            raise ValueError(
                f"cannot read API keys from {path}: {getattr(error, 'strerror', 'not text')}"
            ) from None
    variable = settings.api_key_env or KEY_VARIABLE
    if settings.api_key_env or variable in os.environ:
        sources[variable] = os.environ.get(variable, "")

    keys = []
    for source, text in sources.items():
        lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
        if not lines:
            raise ValueError(f"{source} holds no API key")
        if not all(re.fullmatch(r"[!-~]+", line) for line in lines):
            raise ValueError(f"{source} must hold one API key to a line, in ASCII and with no spaces")
        keys += lines
    if keys and settings.no_auth:
        raise ValueError(
            f"--no-auth asks for no API key, but {next(iter(sources))} has one: leave out either"
        )
    return keys


class RequireKey:
    """Also names the client, in `request.state.client`, so that it shares cached prefixes with no other."""

    def __init__(self, app: ASGIApp, keys: list[str], open_paths: set[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._digests = [_digest(key) for key in keys]  # of equal length, so that comparing tells nothing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_of(scope) in self._open_paths:
            return await self._app(scope, receive, send)
        if not (client := self._identify(Headers(scope=scope))):
            message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key`"
            refusal = ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
            return await error_response(refusal, scope)(scope, receive, send)
        scope["state"]["client"] = client
        await self._app(scope, receive, send)

    def _identify(self, headers: Headers) -> bytes:
        """Anthropic's clients may send both headers, of which only one is meant for us."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = [
            _digest(key.strip())
            for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        ]
        matches = [each for each in sent for digest in self._digests if hmac.compare_digest(each, digest)]
        return matches[0] if matches else b""


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
