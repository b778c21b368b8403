"""The response that runs a request's sequences and sends their text, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.types import Send

from deployments.router.dispatcher import Dispatcher
from serve_app.api.body import off_loop
from serve_app.api.choice import Choice
from serve_app.api.errors import EXPECTED, as_api_error
from serve_app.api.running import RunningResponse, send_json
from serve_app.api.schemas import GenerationBody

T = TypeVar("T")

_INLINE_COLUMNS = 32  # rendered in a few milliseconds
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Envelope:
    """What a route calls its replies."""

    id_prefix: str
    object: str
    chunk_object: str


class ChoicesResponse(RunningResponse):
    def __init__(
        self, dispatcher: Dispatcher, choices: Sequence[Choice], body: GenerationBody, envelope: Envelope
    ) -> None:
        super().__init__(dispatcher, body.service_tier)
        self._choices = choices
        self._body = body
        self._head: dict[str, Any] = {
            "id": f"{envelope.id_prefix}-{uuid.uuid4().hex}",
            "object": envelope.chunk_object if body.stream else envelope.object,
            "created": int(time.time()),
            "model": dispatcher.name,
        }

    async def _answer(self, send: Send) -> None:
        await (self._stream(send) if self._body.stream else self._send_whole(send))

    async def _progress(self) -> AsyncGenerator[tuple[list[Choice], bool], None]:
        """Run the sequences. Gives the choices that have moved on, and whether all have now ended."""
        running = len(self._choices)
        with self._submit([choice.request for choice in self._choices]) as ticket:
            while running:
                moved = {}
                for index, event in await ticket.receive():
                    choice = self._choices[index]
                    if choice.finish_reason:  # tokens that were on their way when a stop string matched
                        continue
                    choice.read(event)
                    moved[index] = choice
                    if choice.finish_reason:
                        self._dispatcher.finish(ticket.jobs[index], choice.finish_reason)
                        running -= 1
                self._head["system_fingerprint"] = ticket.fingerprint
                yield list(moved.values()), not running

    async def _send_whole(self, send: Send) -> None:
        async with aclosing(self._progress()) as progress:
            async for _ in progress:
                pass
        choices = await _render(self._choices, lambda choice: choice.render(streamed=False))
        await send_json(send, self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self, send: Send) -> None:
        started = False
        try:
            async with aclosing(self._progress()) as progress:
                async for moved, ended in progress:
                    events = await _render([choice for choice in moved if choice.has_news], self._chunk)
                    if ended:
                        events += self._ending()
                    if not events:
                        continue
                    if not started:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        started = True
                    await send(
                        {"type": "http.response.body", "body": b"".join(events), "more_body": not ended}
                    )
        except Exception as error:
            if started:  # clients take a stream that merely closes for a success
                await send({"type": "http.response.body", "body": _event(as_api_error(error).body)})
            if not (started and isinstance(error, EXPECTED)):
                raise

    def _chunk(self, choice: Choice) -> bytes:
        chunk = self._head | {"choices": [choice.render(streamed=True)]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return _event(chunk)

    def _ending(self) -> list[bytes]:
        if self._body.stream_options.include_usage:
            return [_event(self._head | {"choices": [], "usage": self._usage()}), b"data: [DONE]\n\n"]
        return [b"data: [DONE]\n\n"]

    def _usage(self) -> dict[str, Any]:
        firsts = self._choices[:: self._body.n]  # a prompt counts once, however many choices it has
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(choice.completion_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }


async def _render(choices: Sequence[Choice], render: Callable[[Choice], T]) -> list[T]:
    is_long = sum(choice.unsent_columns for choice in choices) > _INLINE_COLUMNS
    return await off_loop(lambda: list(map(render, choices)), is_long)


def _event(payload: dict[str, Any]) -> bytes:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return b"data: " + to_json(payload, ensure_ascii=True, inf_nan_mode="null") + b"\n\n"
