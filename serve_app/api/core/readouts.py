"""A response for sequences that are only read: each ends with one event, and nothing is generated."""

from collections.abc import Callable, Sequence
from typing import Any

from starlette.types import Send

from gemma_engine.types import Request, TokenEvent
from serve_app.api.core.admission import unsent_bytes
from serve_app.api.core.errors import ApiError
from serve_app.api.core.models import ServedModel
from serve_app.api.core.running import SEQUENCE_BYTES, RunningResponse


class ReadoutResponse(RunningResponse):
    def __init__(
        self,
        model: ServedModel,
        sequences: Sequence[Request],
        flex: bool,
        render: Callable[[list[TokenEvent]], dict[str, Any]],
    ) -> None:
        """`render` is given the sequences' events, in their order."""
        super().__init__(model, flex)
        self._sequences = sequences
        self._render = render

    async def _answer(self, send: Send) -> None:
        events: dict[int, TokenEvent] = {}
        async with self._submit(self._sequences) as ticket:
            while len(events) < len(self._sequences):
                for index, event in await ticket.receive():
                    if event.error:
                        raise ApiError(500, event.error, code="generation_failed")
                    events[index] = event
                    self._model.dispatcher.finish(ticket.jobs[index], "stop")
        in_order = [events[index] for index in sorted(events)]
        head = {"model": self._model.name, "system_fingerprint": ticket.fingerprint}
        size = SEQUENCE_BYTES * len(in_order) + sum(map(unsent_bytes, in_order))
        await self._send_body(send, lambda: head | self._render(in_order), size)
