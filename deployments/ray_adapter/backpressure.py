"""Makes `send` wait behind Serve's proxy, as it does on a socket.

Serve queues whatever an application sends, and passes all of it to the proxy as one gRPC message. So a large
reply would be refused, and a client that has stopped reading would never be noticed.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.ray_adapter import internals
from deployments.ray_adapter.frames import FRAME_BYTES

MESSAGE_BYTES = 64  # besides its body


class Backpressure:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        taken = asyncio.Event()
        is_queued = internals.when_messages_are_taken(send, taken.set)
        await self._app(scope, receive, _Sender(send, taken) if is_queued else send)


class _Sender:
    def __init__(self, send: Send, taken: asyncio.Event) -> None:
        self._send = send
        self._taken = taken
        self._queued_bytes = 0

    async def __call__(self, message: Message) -> None:
        body = message.get("body", b"")
        starts = range(0, len(body) or 1, FRAME_BYTES)
        for start in starts[:-1]:
            await self._queue({**message, "body": body[start : start + FRAME_BYTES], "more_body": True})
        await self._queue({**message, "body": body[starts[-1] :]} if body else message)

    async def _queue(self, message: Message) -> None:
        if self._queued_bytes >= FRAME_BYTES:
            await self._taken.wait()
        if self._taken.is_set():
            self._taken.clear()
            self._queued_bytes = 0
        self._queued_bytes += MESSAGE_BYTES + len(message.get("body", b""))
        await self._send(message)
