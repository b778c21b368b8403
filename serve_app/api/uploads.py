"""Reads the bodies of POSTs at a pace that leaves the event loop to others, and gives up on one that stalls.

A reply takes some twenty passes of the loop to begin. Left to itself, one pass would read all that every
socket holds.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.core.errors import ApiError
from serve_app.api.errors import route_of
from serve_app.api.openai import transcriptions
from serve_app.media.recordings import MAX_UPLOAD_BYTES

MAX_BODY_BYTES = 32 << 20
PAUSE_S = 15.0  # the longest
BYTES_PER_SECOND = 16 << 10  # the least, on average, after one such pause
READS_PER_PASS = 8  # for each key, besides the first of each body


def most_body_bytes(scope: Scope) -> int:
    return MAX_UPLOAD_BYTES if route_of(scope) == transcriptions.PATH else MAX_BODY_BYTES


class Uploads:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(READS_PER_PASS))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        upload = _Upload(scope, receive, send, self._turns)
        await self._app(scope, upload.receive, upload.send)
        await upload.discard_rest()


class _Upload:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, turns: dict[str, asyncio.Semaphore]
    ) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._turns = turns
        self._bytes = 0
        self._patience_s = PAUSE_S
        self._is_over = False
        self._owes_ending = False

    async def receive(self) -> Message:
        if self._is_over:
            return await self._receive()
        loop = asyncio.get_running_loop()
        if self._bytes:  # a burst of small requests would take long to get in while many streams run
            turns = self._turns[self._scope["state"]["record"].key_name]
            await turns.acquire()
            loop.call_soon(turns.release)

        started = loop.time()
        self._is_over = True  # unless more is to come
        try:
            async with asyncio.timeout(self._patience_s):
                message = await self._receive()
        except TimeoutError:
            reason = f"the body stopped for {PAUSE_S:g} s, or came at under {BYTES_PER_SECOND >> 10} KiB/s"
            raise ApiError(408, reason, code="upload_stalled", headers={"connection": "close"}) from None
        size = len(message.get("body", b""))
        self._bytes += size
        self._patience_s = min(PAUSE_S, self._patience_s - (loop.time() - started) + size / BYTES_PER_SECOND)
        self._is_over = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        """A refusal is sent whole, but left open. Once it ends, the server reads the rest at full speed."""
        if message["type"] == "http.response.body" and not (message.get("more_body") or self._is_over):
            self._owes_ending = True
            message = {**message, "more_body": True}
        await self._send(message)

    async def discard_rest(self) -> None:
        """Most clients read no reply until they have sent all, so the connection cannot simply be closed."""
        if not self._owes_ending:
            return
        with suppress(ApiError):
            while not self._is_over and self._bytes <= most_body_bytes(self._scope):
                await self.receive()
        await self._send({"type": "http.response.body", "body": b""})
