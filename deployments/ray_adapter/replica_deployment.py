"""The model deployment: a thin asynchronous shell around one engine thread."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import psutil
from ray import serve

from deployments.autoscaling import LOAD, Backlog
from deployments.logs import forward_logs
from deployments.ray_adapter import internals
from deployments.ray_adapter.frames import Frame, FrameReader, to_frames
from deployments.replica.core_claims import Claimant, pin_thread
from deployments.replica.engine_thread import EngineThread
from deployments.replica.retrying import keep_trying
from deployments.replica.watchdog import exit_if_hung, exit_replica
from deployments.router.link import Increments, Wanted
from deployments.settings import ModelSettings
from deployments.sizing import with_memory_share
from gemma_engine.system.memory import total_memory
from gemma_engine.system.topology import read_topology
from gemma_engine.types import EngineStats

if TYPE_CHECKING:
    from gemma_engine import Engine

EngineLoader = Callable[[ModelSettings], "Engine"]


def load_engine(settings: ModelSettings) -> "Engine":
    from gemma_engine import Engine  # imports JAX, which only a replica's process may do

    engine = Engine.load(settings.model, **dict(settings.engine_options))
    if not settings.on_demand:  # for which a request would wait at every wake
        engine.prepare_for_grammars()
    return engine


class Replica:
    """The far end of a `ServeLink`. Each call starts with the id of the replica, for `PinnedRouter`."""

    async def __init__(self, settings: ModelSettings, load: EngineLoader) -> None:  # type: ignore[misc]
        def load_on_own_cores() -> "Engine":
            topology = read_topology()
            threads, self._cores = pin_thread(
                settings.threads or 1, topology, settings.pin_cores, claimant, settings.most_replicas - 1
            )
            own = settings.model_copy(update={"threads": threads, "adapters": adapters})
            return keep_trying(partial(load, with_memory_share(own, total_memory(), topology.usable_cores)))

        me = serve.get_replica_context()
        internals.listen_on_node_address()
        forward_logs(f"{settings.served_name}/{me.replica_id.unique_id}")
        adapters = internals.recall(me.app_name) or {}
        claimant = Claimant.of(settings, generation=me.app_name)
        self._batch_readers: dict[str, FrameReader] = {}  # both by stream id
        self._parcel_readers: dict[str, FrameReader] = {}
        self._backlog = Backlog()
        self._engine = EngineThread(load_on_own_cores, on_failure=exit_replica)
        await self._engine.wait_until_loaded()

    async def check_health(self) -> None:
        # Raising would have Serve drain this replica, and wait for streams that can never end.
        exit_if_hung(self._engine)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = await self._engine.stats()
        return {LOAD: stats.running + stats.waiting + self._backlog.total()}

    async def describe(self, _replica_id: str, wanted: Wanted) -> AsyncIterator[Frame]:
        for frame in to_frames([await self._engine.describe(wanted)]):
            yield frame

    async def stream(self, _replica_id: str, stream_id: str, frame: Frame) -> AsyncIterator[Frame]:
        """Any further frames of the first batch come through `submit`."""
        reader = self._batch_readers[stream_id] = FrameReader()
        self._parcel_readers[stream_id] = FrameReader()
        try:
            async with aclosing(self._engine.stream(stream_id, reader.read(frame) or [])) as messages:
                async for events in messages:
                    for part in to_frames(events):
                        yield part
        finally:
            del self._batch_readers[stream_id], self._parcel_readers[stream_id]

    async def submit(self, _replica_id: str, stream_id: str, frame: Frame) -> None:
        if (reader := self._batch_readers.get(stream_id)) and (batch := reader.read(frame)):
            await self._engine.submit(stream_id, batch)

    async def upload(self, _replica_id: str, stream_id: str, frame: Frame) -> None:
        if (reader := self._parcel_readers.get(stream_id)) and (parcels := reader.read(frame)):
            await self._engine.upload(stream_id, dict(parcels))

    async def isolate(self, _replica_id: str, stream_id: str, is_wanted: bool) -> bool:
        return await self._engine.isolate(stream_id, is_wanted)

    async def abort(self, _replica_id: str, request_ids: Sequence[str]) -> None:
        await self._engine.abort(request_ids)

    async def stats(self, _replica_id: str) -> EngineStats:
        return replace(await self._engine.stats(), memory_bytes=psutil.Process().memory_info().rss)

    async def take_increments(self, _replica_id: str) -> Increments:
        return await self._engine.take_increments()

    async def cached_marks(self, _replica_id: str) -> set[int]:
        return await self._engine.cached_marks()

    async def report_backlog(self, _replica_id: str, router_id: str, sequences: float) -> None:
        self._backlog.report(router_id, sequences)
