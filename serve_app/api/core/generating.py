"""The response that runs a request's choices, and sends what a protocol makes of their events."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.types import Send

from deployments.router.jobs import Ticket, scores_bytes
from serve_app.api.core.admission import unsent_bytes
from serve_app.api.core.choice import Choice
from serve_app.api.core.errors import EXPECTED, ApiError, as_api_error
from serve_app.api.core.events import Event, Progress, Usage
from serve_app.api.core.models import ServedModel
from serve_app.api.core.running import RunningResponse
from serve_app.api.core.schema import ReplyBody

KEEP_ALIVE_S = 10.0

SERVER_SENT = b"text/event-stream; charset=utf-8"

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Translator(Protocol):
    """One protocol's side of one reply. It is asked either for `whole`, or for `stream` each time."""

    stream_type: bytes

    def whole(self, progress: Progress) -> dict[str, Any] | str:
        """The body, given every event at once."""

    def start(self, usage: Usage) -> bytes:
        """What opens a stream, before the prompt has been read."""

    def keep_alive(self) -> bytes: ...

    def reading(self, index: int, field: dict[str, Any]) -> bytes:
        """An event that adds nothing to that choice. The field says how much of its prompt is read."""

    def stream(self, progress: Progress) -> bytes:
        """Nothing, if there is nothing to tell yet."""

    def stream_error(self, error: ApiError) -> bytes: ...


class GeneratingResponse(RunningResponse):
    def __init__(
        self,
        model: ServedModel,
        choices: Sequence[Choice],
        translator: Translator,
        body: ReplyBody,
        n: int = 1,
    ) -> None:
        super().__init__(model, body.is_flex)
        self._unfinished = len(choices)
        self._choices = choices
        self._translator = translator
        self._n = n
        self._streams = body.stream
        self._tells_reading = body.return_progress
        self._unsent_bytes = 0  # of the events that have been read

    async def _answer(self, send: Send) -> None:
        async with self._submit([choice.request for choice in self._choices]) as ticket:
            await (self._stream if self._streams else self._send_whole)(ticket, send)

    async def _progress(self, ticket: Ticket) -> Progress:
        """Waits for the next events. If it is cancelled, none is lost."""
        events: dict[int, list[Event]] = {}
        for index, event in await ticket.receive():
            choice = self._choices[index]
            self._unsent_bytes += unsent_bytes(event)
            self._unsent_bytes += scores_bytes(choice.request) if event.prompt_logprobs else 0
            if choice.finish_reason:  # tokens that were on their way when a stop string matched
                continue
            events.setdefault(index, []).extend(choice.read(event))
            if choice.finish_reason:
                self._model.dispatcher.finish(ticket.jobs[index], choice.finish_reason)
                self._unfinished -= 1
        return Progress(events, self._usage(), ticket.fingerprint, is_last=not self._unfinished)

    async def _send_whole(self, ticket: Ticket, send: Send) -> None:
        events: dict[int, list[Event]] = {index: [] for index in range(len(self._choices))}
        while self._unfinished:
            progress = await self._progress(ticket)
            for index, new in progress.events.items():
                events[index] += new
        whole = partial(self._translator.whole, replace(progress, events=events))
        await self._send_body(send, whole, self._unsent_bytes)

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        """It opens at once and never falls silent, or clients would give up on a long prompt."""
        loop = asyncio.get_running_loop()
        translator = self._translator
        ticket.wants_progress = self._tells_reading
        await open_stream(send, translator.stream_type)
        await send_part(send, translator.start(self._usage()))
        speak_by = loop.time() + KEEP_ALIVE_S
        try:
            while self._unfinished:
                try:
                    async with asyncio.timeout_at(speak_by):
                        progress = await self._progress(ticket)
                except TimeoutError:
                    data = translator.keep_alive()
                else:
                    data = self._reading(ticket)
                    data += await self._write(partial(translator.stream, progress), self._unsent_bytes)
                if data:
                    await send_part(send, data, is_last=not self._unfinished)
                    speak_by = loop.time() + KEEP_ALIVE_S
                self._admission.release(self._unsent_bytes)
                self._unsent_bytes = 0
        except Exception as error:  # clients take a stream that merely closes for a success
            failure = as_api_error(error)
            self._admission.record.refuse(failure.reason)
            await send_part(send, translator.stream_error(failure), is_last=True)
            if not isinstance(error, EXPECTED):
                raise

    def _reading(self, ticket: Ticket) -> bytes:
        events = []
        for index, each in ticket.take_progress().items():
            counts = {"total": each.total, "cache": each.cached, "processed": each.processed}
            field = {"prompt_progress": counts | {"time_ms": round(1000 * each.seconds)}}
            events.append(self._translator.reading(index, field))
        return b"".join(events)

    def _usage(self) -> Usage:
        firsts = self._choices[:: self._n]
        thoughts = [choice.thoughts for choice in self._choices if choice.thoughts]
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt) for choice in firsts),
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
            completion_tokens=sum(choice.completion_tokens for choice in self._choices),
            thinking_tokens=sum(each.tokens for each in thoughts) if thoughts else None,
            dropped_turns=firsts[0].dropped_turns,
        )


def streamed_json(payload: dict[str, Any]) -> bytes:
    """ASCII only: some clients also split lines at U+2028 and U+0085."""
    return to_json(payload, ensure_ascii=True, inf_nan_mode="null")


def server_sent(payload: dict[str, Any], name: str = "") -> bytes:
    data = b"data: " + streamed_json(payload) + b"\n\n"
    return f"event: {name}\n".encode() + data if name else data


async def open_stream(send: Send, stream_type: bytes) -> None:
    headers = [(b"content-type", stream_type), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def send_part(send: Send, data: bytes, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not is_last})
