"""Links to the replicas of a Serve deployment, kept in step with the replicas that Serve lists."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.ray_adapter import internals
from deployments.ray_adapter.frames import Frame, FrameReader, to_frames
from deployments.router.dispatcher import Dispatcher
from deployments.router.link import Description, Increments, Message, Wanted
from deployments.router.parcels import Parcel, ParcelName
from gemma_engine.types import EngineStats, Request

CALL_TIMEOUT_S = 60.0  # Serve lets a call to an absent replica wait for ever
UNLISTED_TIMEOUT_S = 0.5  # enough for the answer to a call that had already arrived

_followers: dict[Hashable, Callable[[set[str]], None]] = {}  # by deployment id
_shutdowns: set[asyncio.Task[None]] = set()


def report_replicas(deployment_id: Hashable, replica_ids: set[str]) -> None:
    if follower := _followers.get(deployment_id):
        follower(replica_ids)


def follow_replicas(handle: DeploymentHandle, dispatcher: Dispatcher, stack: ExitStack) -> None:
    """Until the stack is closed, give `dispatcher` a link to each replica behind `handle`."""
    links: dict[str, ServeLink] = {}

    def update(replica_ids: set[str]) -> None:
        for replica_id in links.keys() - replica_ids:
            links.pop(replica_id).unlist()
            dispatcher.replicas.remove(replica_id)
        for replica_id in replica_ids - links.keys():
            links[replica_id] = ServeLink(handle, replica_id)
            dispatcher.replicas.add(replica_id, links[replica_id])

    @stack.callback
    def stop() -> None:
        del _followers[handle.deployment_id]
        update(set())
        _shutdowns.add(shutdown := asyncio.create_task(handle.shutdown_async()))
        shutdown.add_done_callback(_shutdowns.remove)

    _followers[handle.deployment_id] = update
    # On our own loop, no message crosses threads, and `update` needs no lock.
    internals.route_on_this_loop(handle)


def call_unattached(remote: Callable[..., Any], *args: object) -> Any:
    """Make a call that belongs to no HTTP request.

    Serve cancels a call with the request in whose context it was made, and spins for ever on two calls of
    one request that are pinned to different replicas.
    """
    return contextvars.Context().run(remote, *args)


class ServeLink:
    """A `ReplicaLink` to one `Replica`."""

    def __init__(self, handle: DeploymentHandle, replica_id: str) -> None:
        self._replica_id = replica_id
        self._describe = internals.method(handle, "describe", stream=True)  # a tokenizer takes many frames
        self._stream = internals.method(handle, "stream", stream=True)
        self._submit = internals.method(handle, "submit")
        self._upload = internals.method(handle, "upload")
        self._isolate = internals.method(handle, "isolate")
        self._abort = internals.method(handle, "abort")
        self._stats = internals.method(handle, "stats")
        self._take_increments = internals.method(handle, "take_increments")
        self._cached_marks = internals.method(handle, "cached_marks")
        self._report_backlog = internals.method(handle, "report_backlog")
        self._timeout_s = CALL_TIMEOUT_S
        self._timeouts: set[asyncio.Timeout] = set()

    def unlist(self) -> None:
        """The replica is dead or draining. Either way no call will reach it, so stop waiting for that."""
        self._timeout_s = UNLISTED_TIMEOUT_S
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time() + UNLISTED_TIMEOUT_S)

    async def describe(self, wanted: Wanted) -> Description:
        frames: Any = call_unattached(self._describe.remote, self._replica_id, wanted)
        try:
            async with self._deadline():
                (description,) = await _read_message(frames)
        finally:
            frames.cancel()
        return description

    async def stream(self, stream_id: str, batch: Sequence[Request]) -> AsyncGenerator[Message, None]:
        first, *others = to_frames(list(batch))
        frames: Any = call_unattached(self._stream.remote, self._replica_id, stream_id, first)
        try:
            async with self._deadline():
                opening = await _read_message(frames)
            await self._send(self._submit, stream_id, others)
            yield opening
            while True:
                yield await _read_message(frames)
        finally:
            frames.cancel()

    async def submit(self, stream_id: str, batch: Sequence[Request]) -> None:
        await self._send(self._submit, stream_id, to_frames(list(batch)))

    async def upload(self, stream_id: str, parcels: Mapping[ParcelName, Parcel | None]) -> None:
        await self._send(self._upload, stream_id, to_frames(list(parcels.items())))

    async def isolate(self, stream_id: str, is_wanted: bool) -> bool:
        return await self._call(self._isolate, stream_id, is_wanted)

    async def abort(self, request_ids: Sequence[str]) -> None:
        await self._call(self._abort, request_ids)

    async def stats(self) -> EngineStats:
        return await self._call(self._stats)

    async def take_increments(self) -> Increments:
        return await self._call(self._take_increments)

    async def cached_marks(self) -> set[int]:
        return await self._call(self._cached_marks)

    async def report_backlog(self, router_id: str, sequences: float) -> None:
        await self._call(self._report_backlog, router_id, sequences)

    async def _send(self, method: DeploymentHandle, stream_id: str, frames: list[Frame]) -> None:
        for frame in frames:
            await self._call(method, stream_id, frame)

    async def _call(self, method: DeploymentHandle, *args: object) -> Any:
        response: Any = call_unattached(method.remote, self._replica_id, *args)
        try:
            async with self._deadline():
                return await response
        except BaseException:
            response.cancel()
            raise

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        async with asyncio.timeout(self._timeout_s) as timeout:
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._timeouts.remove(timeout)


async def _read_message(frames: AsyncIterator[Frame]) -> list[Any]:
    reader = FrameReader()
    async for frame in frames:
        if (events := reader.read(frame)) is not None:
            return events
    raise ConnectionError("the replica closed its stream")
