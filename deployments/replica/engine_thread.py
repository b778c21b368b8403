"""One engine on a thread of its own, offered to an event loop. Neither ever waits for the other."""

import asyncio
import logging
import operator
import queue
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from deployments.router.link import Description, Increments, Message, Returned, Wanted
from deployments.router.parcels import Parcel, ParcelName, with_media
from gemma_engine.errors import ModelError, RequestError
from gemma_engine.types import EngineStats, PromptProgress, Request, TokenEvent

if TYPE_CHECKING:
    from gemma_engine import Engine
    from gemma_engine.core.loaded_model import AdapterChange

logger = logging.getLogger(__name__)

# A message costs milliseconds of CPU on its way to the client, about as much for one token as for hundreds.
COALESCE_S = 0.1
PROGRESS_SLOWNESS = 10  # a message with nothing but progress waits so many times as long
HEARTBEAT_S = 3.0

T = TypeVar("T")


@dataclass(eq=False)
class _Outbox:
    """The events that one stream is owed. Only the engine thread touches it."""

    post: Callable[[Message], object]
    progress: dict[str, PromptProgress] = field(default_factory=dict)  # the latest of each request
    held: dict[str, TokenEvent] = field(default_factory=dict)
    unheard: set[str] = field(default_factory=set)  # requests that have had no event yet
    due: float = 0.0
    progress_due: float = 0.0

    def add(self, event: TokenEvent) -> None:
        if event.finish_reason or event.request_id in self.unheard:
            self.unheard.discard(event.request_id)
            self.due = 0.0
        held = self.held.setdefault(event.request_id, event)
        if held is not event:
            held.extend(event)

    def flush_if_due(self, now: float, coalesce_s: float) -> None:
        if (self.held and now >= self.due) or (self.progress and now >= self.progress_due):
            self.post([*self.progress.values(), *self.held.values()])
            self.progress = {}
            self.held = {}
            self.due = now + coalesce_s
            self.progress_due = now + PROGRESS_SLOWNESS * coalesce_s


class EngineThread:
    """The calls of a `ReplicaLink`, for an engine in this process.

    `on_failure` is called on the engine's thread if a step raises, after which nothing more is served.
    """

    def __init__(
        self,
        load: Callable[[], "Engine"],
        on_failure: Callable[[Exception], object],
        coalesce_s: float = COALESCE_S,
    ) -> None:
        self._on_failure = on_failure
        self._coalesce_s = coalesce_s
        self._loaded: Future[None] = Future()
        self._table_number = -1  # that `describe` has obeyed
        self._adapting: asyncio.Task[str | None] | None = None
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._streams: dict[str, _Outbox] = {}  # these two are the loop's
        self._parcels: dict[str, dict[ParcelName, Parcel]] = {}  # by stream id
        self._owners: dict[str, _Outbox] = {}  # the thread's, by request id
        self._isolated: _Outbox | None = None  # the thread's too: the only stream that is served
        self._stats = EngineStats(0, 0, 0, 0, 0)
        self._taken = Increments()  # by all routers so far
        self._turns = 0  # of the thread's loop
        self._waiting_for_work = False
        self._last_change: tuple[object, float] = (None, 0.0)
        self._start(load)

    async def wait_until_loaded(self) -> None:
        """Raises whatever kept the engine from loading."""
        await asyncio.shield(asyncio.wrap_future(self._loaded))

    async def describe(self, wanted: Wanted) -> Description:
        await self.wait_until_loaded()
        if not self._adapting or wanted.table_number > self._table_number:
            self._table_number = wanted.table_number
            self._commands.put(partial(self._engine.cap_memory, wanted.memory_cap))
            self._adapting = asyncio.create_task(self._adapt(wanted.adapters, self._adapting))
        fault = await asyncio.shield(self._adapting)
        return Description(self._engine.card, fault)

    async def stream(self, stream_id: str, batch: Sequence[Request]) -> AsyncGenerator[Message, None]:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        outbox = _Outbox(lambda events: loop.call_soon_threadsafe(messages.put_nowait, events))
        self._streams[stream_id] = outbox
        self._parcels[stream_id] = {}
        try:
            await self.submit(stream_id, batch)
            yield []
            while True:
                events: Message = []
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_S):
                        events = await messages.get()
                yield events
        finally:
            del self._streams[stream_id], self._parcels[stream_id]
            self._commands.put(partial(self._abandon, outbox))

    async def submit(self, stream_id: str, batch: Sequence[Request]) -> None:
        if outbox := self._streams.get(stream_id):  # else it was closed while this call was on its way
            self._commands.put(partial(self._add, outbox, with_media(batch, self._parcels[stream_id])))

    async def upload(self, stream_id: str, parcels: Mapping[ParcelName, Parcel | None]) -> None:
        held = self._parcels.get(stream_id, {})
        for name, parcel in parcels.items():
            if parcel:
                held[name] = parcel
            else:
                held.pop(name, None)

    async def isolate(self, stream_id: str, is_wanted: bool) -> bool:
        outbox = self._streams.get(stream_id)
        return outbox is not None and await self._ask(partial(self._isolate, outbox, is_wanted))

    async def abort(self, request_ids: Sequence[str]) -> None:
        self._commands.put(partial(self._abort, request_ids))

    async def stats(self) -> EngineStats:
        return self._stats

    async def take_increments(self) -> Increments:
        stats = self._stats
        before = self._taken
        self._taken = Increments(stats.preemptions, stats.loaded_tokens, stats.store_faults)
        return Increments(*map(operator.sub, self._taken, before))

    async def cached_marks(self) -> set[int]:
        return await self._ask(lambda: self._engine.cached_marks())

    def stalled_for(self, now: float) -> float:
        """How long the engine has had work, yet computed nothing. As exact as the calls are frequent."""
        state = (self._turns, self._engine.progress)
        if self._waiting_for_work or state != self._last_change[0]:
            self._last_change = state, now
        return now - self._last_change[1]

    def stop(self) -> None:
        self._commands.put(None)

    async def _adapt(self, places: Mapping[str, str], earlier: Awaitable[object] | None) -> str | None:
        """Gives any fault. Packing and compiling take seconds, so they have a thread of their own."""
        if earlier:
            await earlier
        if places.keys() == self._engine.card.adapters.keys():
            return None
        try:
            change = await asyncio.to_thread(self._engine.prepare_adapters, places)
        except Exception as error:
            logger.error(
                "The adapters stay as they were. %s", error, exc_info=not isinstance(error, ModelError)
            )
            return str(error) or repr(error)
        await self._ask(partial(self._change_adapters, change))
        return None

    def _change_adapters(self, change: "AdapterChange") -> None:
        for event in self._engine.change_adapters(change):
            outbox = self._owners[event.request_id]
            self._abort([event.request_id])
            outbox.post([event])

    async def _ask(self, question: Callable[[], T]) -> T:
        """On the engine's thread, between two steps."""
        answer: Future[T] = Future()
        self._commands.put(lambda: answer.set_result(question()))
        return await asyncio.shield(asyncio.wrap_future(answer))

    def _start(self, load: Callable[[], "Engine"]) -> None:
        threading.Thread(target=self._run, args=(load,), name="engine", daemon=True).start()

    def _run(self, load: Callable[[], "Engine"]) -> None:
        try:
            self._engine = load()
        except Exception as error:
            self._loaded.set_exception(error)
            return
        self._loaded.set_result(None)
        try:
            while self._turn():
                pass
        except Exception as error:
            self._on_failure(error)

    def _turn(self) -> bool:
        """One step or one command, for which it may wait. False once it has been told to stop."""
        self._stats = self._engine.stats
        self._turns += 1
        if self._engine.busy and self._commands.empty():
            self._publish(self._engine.step())
            return True
        command = self._next_command()
        if command:
            command()
        return command is not None

    def _next_command(self) -> Callable[[], None] | None:
        self._waiting_for_work = True
        command = self._commands.get()
        self._waiting_for_work = False
        return command

    def _publish(self, events: list[TokenEvent]) -> None:
        outboxes = set(self._owners.values())
        for progress in self._engine.prompt_progress:
            self._owners[progress.request_id].progress[progress.request_id] = progress
        for event in events:
            self._owners[event.request_id].add(event)
            if event.finish_reason:
                del self._owners[event.request_id]
                self._isolated = None  # so that a router that has frozen does not keep this replica
        now = time.monotonic()
        for outbox in outboxes:
            outbox.flush_if_due(now, self._coalesce_s)

    def _add(self, outbox: _Outbox, batch: Sequence[Request]) -> None:
        if self._isolated not in (None, outbox):
            outbox.post([Returned(request.id) for request in batch])
            return
        for request in batch:
            try:
                self._engine.add(request)
            except RequestError as error:
                outbox.post([TokenEvent(request.id, finish_reason="error", error=str(error))])
            else:
                self._owners[request.id] = outbox
                outbox.unheard.add(request.id)

    def _abort(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            if outbox := self._owners.pop(request_id, None):
                self._engine.abort(request_id)
                outbox.progress.pop(request_id, None)
                outbox.held.pop(request_id, None)
                outbox.unheard.discard(request_id)

    def _isolate(self, outbox: _Outbox, is_wanted: bool) -> bool:
        if self._isolated not in (None, outbox):
            return not is_wanted
        self._isolated = outbox if is_wanted else None
        for request_id, owner in list(self._owners.items()):
            if is_wanted and owner is not outbox:
                self._abort([request_id])
                owner.post([Returned(request_id)])
        return True

    def _abandon(self, outbox: _Outbox) -> None:
        self._isolate(outbox, is_wanted=False)
        self._abort([request_id for request_id, owner in self._owners.items() if owner is outbox])
