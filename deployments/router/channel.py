"""One open stream from a replica, and the calls that go to it meanwhile."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import aclosing, suppress
from itertools import islice
from typing import NamedTuple, Protocol

from deployments.router.batcher import BatchLimits
from deployments.router.link import Message, ReplicaLink
from deployments.router.parcels import Parcel, ParcelName, parcel_bytes
from gemma_engine.types import Request

logger = logging.getLogger(__name__)

LOOKAHEAD = 128  # requests beyond a batch, from among which shorter ones may join it
SILENCE_S = 15.0  # a replica speaks every few seconds, however long its step; a frozen one does not


class Order(NamedTuple):
    request: Request  # without its media
    parcels: Collection[ParcelName]  # that must be there before it


class ChannelObserver(Protocol):
    def on_batch(self, size: int) -> None: ...

    def on_message(self, message: Message) -> None: ...

    def on_call_failed(self) -> None:
        """No more will be made. The stream says whether the replica is dead, or only draining."""

    def on_undelivered(self, request_ids: list[str]) -> None:
        """The replica lives, but has not taken these."""

    def on_broken(self, error: Exception) -> None: ...


class Channel:
    """Requests go one call at a time, so that no abort overtakes its batch. Pictures go beside them."""

    def __init__(
        self, link: ReplicaLink, parcels: Mapping[ParcelName, Parcel], observer: ChannelObserver
    ) -> None:
        """The replica is kept in step with `parcels`, which the caller changes."""
        self.is_isolated = False  # the replica has said that it runs nothing else
        self._link = link
        self._parcels = parcels
        self._observer = observer
        self._id = uuid.uuid4().hex
        self._limits = BatchLimits(size=1, wait_s=0)  # until `send` gives others
        self._unsent: dict[str, Order] = {}
        self._unconfirmed: list[str] = []  # in the call that is under way
        self._aborted: list[str] = []
        self._uploaded: set[ParcelName] = set()
        self._wants_isolation = False
        self._has_failed = False
        self._may_call = asyncio.Event()
        self._may_upload = asyncio.Event()
        self._is_closed = False
        # In a context of its own, or its log lines would carry the id of whichever request came first.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def send(self, orders: Collection[Order], limits: BatchLimits) -> None:
        """They join any that are still waiting for a call."""
        self._limits = limits
        self._unsent |= {order.request.id: order for order in orders}
        self._may_call.set()
        self._may_upload.set()

    def abort(self, request_id: str) -> None:
        if not self._unsent.pop(request_id, None):
            self._aborted.append(request_id)
            self._may_call.set()

    def drop_unused_parcels(self) -> None:
        self._may_upload.set()

    def isolate(self, is_wanted: bool) -> None:
        if is_wanted != self._wants_isolation:
            self._wants_isolation = is_wanted
            self._may_call.set()

    def close(self) -> None:
        """Which aborts its requests."""
        self._is_closed = True
        self._task.cancel()

    async def _run(self) -> None:
        first_batch = [] if self._wants_isolation else self._take_batch()
        try:
            async with (
                aclosing(self._link.stream(self._id, first_batch)) as messages,
                asyncio.TaskGroup() as group,
            ):
                await _next_message(messages)
                group.create_task(self._repeat(self._make_next_call, self._may_call))
                group.create_task(self._repeat(self._upload_next, self._may_upload))
                while True:
                    self._observer.on_message(await _next_message(messages))
                    if self._has_failed:
                        self._give_back()
        except Exception as error:
            if not self._is_closed:
                self._observer.on_broken(error)

    async def _repeat(self, call: Callable[[], Awaitable[bool]], has_work: asyncio.Event) -> None:
        """`call` gives whether it found anything to do."""
        try:
            while not self._has_failed:
                has_work.clear()
                if not await call():
                    await has_work.wait()
        except Exception as error:
            logger.warning("A replica takes no more calls: %r", error)
            self._has_failed = True
            self._observer.on_call_failed()

    async def _make_next_call(self) -> bool:
        if request_ids := self._aborted:
            self._aborted = []
            with suppress(Exception):  # a draining replica takes no calls, yet still serves its other jobs
                await self._link.abort(request_ids)
        elif self._wants_isolation != self.is_isolated:
            await self._switch_isolation(self._wants_isolation)
        elif batch := self._take_batch():
            self._unconfirmed = [request.id for request in batch]
            await self._link.submit(self._id, batch)
            self._unconfirmed = []
        else:
            return False
        return True

    async def _switch_isolation(self, is_wanted: bool) -> None:
        self.is_isolated = False
        if await self._link.isolate(self._id, is_wanted):
            self.is_isolated = is_wanted
        else:  # another router was first
            self._wants_isolation = False
            self._give_back()

    def _take_batch(self) -> list[Request]:
        orders = (order for order in self._unsent.values() if not (order.parcels and self._missing(order)))
        ready = [order.request for order in islice(orders, self._limits.size + LOOKAHEAD)]
        batch = [ready[number] for number in self._limits.choose([len(each.prompt) for each in ready])]
        for request in batch:
            del self._unsent[request.id]
        if batch:
            self._observer.on_batch(len(batch))
        return batch

    def _missing(self, order: Order) -> list[ParcelName]:
        return [name for name in order.parcels if name not in self._uploaded]

    async def _upload_next(self) -> bool:
        """First it drops what is unused. Then one parcel, for the request that lacks the fewest bytes."""
        if unused := self._uploaded - self._parcels.keys():
            self._uploaded -= unused
            await self._link.upload(self._id, dict.fromkeys(unused))
            return True
        missing = filter(None, map(self._missing, self._unsent.values()))
        names = min(missing, key=self._num_bytes, default=None)
        if not names:
            return False
        await self._link.upload(self._id, {names[0]: self._parcels[names[0]]})
        self._uploaded.add(names[0])
        self._may_call.set()
        return True

    def _num_bytes(self, names: list[ParcelName]) -> int:
        return sum(parcel_bytes(self._parcels[name]) for name in names)

    def _give_back(self) -> None:
        request_ids = [*self._unconfirmed, *self._unsent]
        self._unconfirmed = []
        self._unsent = {}
        if request_ids:
            self._observer.on_undelivered(request_ids)


async def _next_message(messages: AsyncIterator[Message]) -> Message:
    async with asyncio.timeout(SILENCE_S):
        return await anext(messages)
