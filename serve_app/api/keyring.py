"""The API keys that hold now. Their file is read again while the service runs."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from deployments.router.accounts import Key
from deployments.settings import Settings
from serve_app.api.key_file import parse_keys
from serve_app.text_files import read_text

logger = logging.getLogger(__name__)

KEY_VARIABLE = "GEMMA_SERVE_API_KEY"
FRESH_S = 1.0  # a request meets keys that were read no longer ago
SETTLING_S = 0.05  # a file that changes within this is still being written
PATIENCE_S = 1.0  # for a disk that hangs


class Keyring:
    def __init__(self, settings: Settings, on_reload: Callable[[bool], None] = lambda is_stale: None) -> None:
        """A source that was named but holds no key is an error, or the service could come up open."""
        self._path = settings.api_key_file
        self._on_reload = on_reload
        self._text = _read(self._path) if self._path else ""
        self._fault = ""  # the latest that was logged
        self._read_at = -FRESH_S
        self._reloading: asyncio.Task[None] | None = None

        self._of_variable: dict[str, Key] = {}
        variable = settings.api_key_env or KEY_VARIABLE
        if settings.api_key_env or variable in os.environ:
            self._of_variable = parse_keys(os.environ.get(variable, ""), variable, "variable")
            _check_source(variable, self._of_variable, settings)
        of_file = parse_keys(self._text, str(self._path), "line")
        if self._path:
            _check_source(str(self._path), of_file, settings)
        self._use(of_file)
        self.is_locked = bool(self._keys)  # it stays so, even if every key is taken out

    def find(self, secret: str) -> tuple[bytes, Key] | None:
        """With its digest. The time that looking a digest up takes tells nothing of any secret."""
        digest = _digest(secret)
        return (digest, self._keys[digest]) if digest in self._keys else None

    async def refresh(self) -> None:
        if not self._path:
            return
        now = asyncio.get_running_loop().time()
        if not self._reloading or (self._reloading.done() and now > self._read_at + FRESH_S):
            self._read_at = now
            self._reloading = asyncio.create_task(self._reload(self._path))
        if not self._reloading.done():
            await asyncio.wait([self._reloading], timeout=max(0, self._read_at + PATIENCE_S - now))

    async def _reload(self, path: Path) -> None:
        try:
            text = await asyncio.to_thread(_read, path)
            if text != self._text:
                await asyncio.sleep(SETTLING_S)
                if text != await asyncio.to_thread(_read, path):
                    return
                keys = parse_keys(text, str(path), "line")
                self._use(keys)
                self._text = text
                logger.info("Read %d API keys from %s.", len(keys), path)
        except ValueError as error:
            if str(error) != self._fault:
                logger.error("%s. The last good keys stay in use.", error)
            self._fault = str(error)
        else:
            self._fault = ""
        self._on_reload(bool(self._fault))

    def _use(self, of_file: dict[str, Key]) -> None:
        self._keys = {_digest(secret): key for secret, key in (self._of_variable | of_file).items()}


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "not text")
        raise ValueError(f"cannot read API keys from {path}: {reason}") from None


def _check_source(source: str, keys: dict[str, Key], settings: Settings) -> None:
    if not keys:
        raise ValueError(f"{source} holds no API key")
    if settings.no_auth:
        raise ValueError(f"--no-auth asks for no API key, but {source} has one: leave out either")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
