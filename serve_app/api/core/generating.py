"""The response that runs a request's choices, and sends what a protocol makes of their events."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from starlette.types import Send

from serve_app.api.core.body import off_loop
from serve_app.api.core.choice import Choice
from serve_app.api.core.errors import EXPECTED, ApiError, as_api_error
from serve_app.api.core.events import Event, LensColumn, Progress, Usage
from serve_app.api.core.models import ServedModel
from serve_app.api.core.running import RunningResponse, send_json

T = TypeVar("T")

_INLINE_COLUMNS = 32  # of the lens: translated in a few milliseconds
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Translator(Protocol):
    """One protocol's side of one reply. It is asked either for `whole`, or for `stream` each time."""

    def whole(self, progress: Progress) -> dict[str, Any]:
        """The body, given every event at once."""

    def stream(self, progress: Progress) -> bytes:
        """Server-sent events; none, if there is nothing to tell yet."""

    def stream_error(self, error: ApiError) -> bytes: ...


class GeneratingResponse(RunningResponse):
    def __init__(
        self,
        model: ServedModel,
        choices: Sequence[Choice],
        translator: Translator,
        *,
        n: int,
        stream: bool,
        flex: bool,
    ) -> None:
        super().__init__(model, flex)
        self._choices = choices
        self._translator = translator
        self._n = n
        self._streams = stream

    async def _answer(self, send: Send) -> None:
        await (self._stream(send) if self._streams else self._send_whole(send))

    async def _progress(self) -> AsyncGenerator[Progress, None]:
        running = len(self._choices)
        with self._submit([choice.request for choice in self._choices]) as ticket:
            while running:
                events: dict[int, list[Event]] = {}
                for index, event in await ticket.receive():
                    choice = self._choices[index]
                    if choice.finish_reason:  # tokens that were on their way when a stop string matched
                        continue
                    events.setdefault(index, []).extend(choice.read(event))
                    if choice.finish_reason:
                        self._model.dispatcher.finish(ticket.jobs[index], choice.finish_reason)
                        running -= 1
                yield Progress(events, self._usage(), ticket.fingerprint, is_last=not running)

    async def _send_whole(self, send: Send) -> None:
        events: dict[int, list[Event]] = {index: [] for index in range(len(self._choices))}
        async with aclosing(self._progress()) as stream:
            async for progress in stream:
                for index, new in progress.events.items():
                    events[index] += new
        await send_json(send, await _translate(self._translator.whole, replace(progress, events=events)))

    async def _stream(self, send: Send) -> None:
        started = False
        try:
            async with aclosing(self._progress()) as stream:
                async for progress in stream:
                    if not (data := await _translate(self._translator.stream, progress)):
                        continue
                    if not started:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        started = True
                    await send(
                        {"type": "http.response.body", "body": data, "more_body": not progress.is_last}
                    )
        except Exception as error:
            if started:  # clients take a stream that merely closes for a success
                await send(
                    {"type": "http.response.body", "body": self._translator.stream_error(as_api_error(error))}
                )
            if not (started and isinstance(error, EXPECTED)):
                raise

    def _usage(self) -> Usage:
        firsts = self._choices[:: self._n]
        thoughts = [choice.thoughts for choice in self._choices if choice.thoughts]
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt) for choice in firsts),
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
            completion_tokens=sum(choice.completion_tokens for choice in self._choices),
            thinking_tokens=sum(each.tokens for each in thoughts) if thoughts else None,
        )


async def _translate(translate: Callable[[Progress], T], progress: Progress) -> T:
    columns = sum(isinstance(event, LensColumn) for events in progress.events.values() for event in events)
    return await off_loop(lambda: translate(progress), columns > _INLINE_COLUMNS)
