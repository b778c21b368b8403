"""A response that runs work in a dispatcher."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from deployments.router.jobs import Ticket, marks_for, scores_bytes
from gemma_engine.types import Request
from serve_app.api.core.admission import Admission
from serve_app.api.core.models import ServedModel

T = TypeVar("T")

SEQUENCE_BYTES = 4096  # besides its prompt
INLINE_REPLY_BYTES = 1 << 20  # in memory: so much is written out in a few milliseconds


class RunningResponse(Response, ABC):
    """No header is sent before its work is admitted, so a refusal has a status of its own."""

    def __init__(self, model: ServedModel, flex: bool) -> None:
        super().__init__()
        self._model = model
        self._flex = flex

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._admission: Admission = scope["state"]["admission"]
        await self._answer(send)

    @abstractmethod
    async def _answer(self, send: Send) -> None: ...

    @asynccontextmanager
    async def _submit(self, requests: Sequence[Request]) -> AsyncIterator[Ticket]:
        """Their prompts are held already."""
        admission = self._admission
        admission.hold(sum(SEQUENCE_BYTES + scores_bytes(request) for request in requests))
        marks = await admission.run(lambda: marks_for(requests), is_long=len(requests) > 128, size=0)
        admission.check_tokens()
        with self._model.dispatcher.submit(
            requests, admission, self._flex, marks, self._model.card
        ) as ticket:
            admission.on_queued(ticket)
            yield ticket

    async def _write(self, write: Callable[[], T], size: int) -> T:
        """For a part of the reply that takes `size` in memory."""
        if size <= INLINE_REPLY_BYTES:
            return write()
        return await self._admission.run(write, is_long=True, size=2 * size)

    async def _send_body(self, send: Send, payload: Callable[[], dict[str, Any] | str], size: int) -> None:
        """A string goes as plain text."""

        def written() -> tuple[bytes, bytes]:
            if isinstance(body := payload(), str):
                return b"text/plain; charset=utf-8", body.encode()
            return b"application/json", to_json(body, inf_nan_mode="null")

        media_type, data = await self._write(written, size)
        headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data})
