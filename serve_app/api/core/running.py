"""A response that runs work in a dispatcher for as long as its client stays."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from deployments.router.jobs import Ticket
from gemma_engine.types import Request
from serve_app.api.core.models import ServedModel


class RunningResponse(Response, ABC):
    """No header is sent before its work is admitted, so a refusal has a status of its own."""

    def __init__(self, model: ServedModel, flex: bool) -> None:
        super().__init__()
        self._model = model
        self._flex = flex
        self._name = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._name = scope["state"]["request_id"]
        answering = asyncio.create_task(self._answer(send))
        leaving = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            # Past the deadline, only a client that does not even read its error keeps us waiting.
            done, _ = await asyncio.wait(
                (answering, leaving),
                timeout=self._model.dispatcher.timeout_s + 10,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            answering.cancel()
            leaving.cancel()
        if answering in done:
            answering.result()

    @abstractmethod
    async def _answer(self, send: Send) -> None: ...

    def _submit(self, requests: Sequence[Request]) -> AbstractContextManager[Ticket]:
        return self._model.dispatcher.submit(requests, self._name, self._flex)


async def send_json(send: Send, payload: dict[str, Any]) -> None:
    data = to_json(payload, inf_nan_mode="null")
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
