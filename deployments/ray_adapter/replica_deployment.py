"""The model deployment: a thin asynchronous shell around one engine thread."""

import pickle
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import TYPE_CHECKING

from deployments.autoscaling import LOAD, Backlog
from deployments.replica.core_claims import pin_thread
from deployments.replica.engine_thread import EngineThread
from deployments.replica.watchdog import exit_if_hung, exit_replica
from deployments.settings import ModelSettings
from gemma_engine.core.card import ModelCard
from gemma_engine.types import EngineStats, Request

if TYPE_CHECKING:
    from gemma_engine import Engine

# Serve's gRPC transport refuses messages over 4 MiB, and the logprobs of a long prompt can be larger.
FRAME_BYTES = 1 << 20

EngineLoader = Callable[[ModelSettings], "Engine"]


def load_engine(settings: ModelSettings) -> "Engine":
    from gemma_engine import Engine  # imports JAX, which only a replica's process may do

    return Engine.load(settings.model, **asdict(settings.engine_options))


class Replica:
    """The far end of a `ServeLink`. Each call starts with the id of the replica, for `PinnedRouter`."""

    async def __init__(self, settings: ModelSettings, load: EngineLoader) -> None:  # type: ignore[misc]
        def load_on_own_cores() -> "Engine":
            threads, self._cores = pin_thread(settings.threads or 1)
            return load(settings.model_copy(update={"threads": threads}))

        self._backlog = Backlog()
        self._engine = EngineThread(load_on_own_cores, on_failure=exit_replica)
        await self._engine.describe()

    async def check_health(self) -> None:
        # Raising would have Serve drain this replica, and wait for streams that can never end.
        exit_if_hung(self._engine)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = await self._engine.stats()
        return {LOAD: stats.running + stats.waiting + self._backlog.total()}

    async def describe(self, _replica_id: str) -> ModelCard:
        return await self._engine.describe()

    async def stream(
        self, _replica_id: str, stream_id: str, batch: Sequence[Request]
    ) -> AsyncIterator[tuple[bytes, bool]]:
        """Each message is pickled and cut into frames: (bytes, whether this is its last)."""
        async with aclosing(self._engine.stream(stream_id, batch)) as messages:
            async for events in messages:
                data = pickle.dumps(events)
                for start in range(0, len(data), FRAME_BYTES):
                    yield data[start : start + FRAME_BYTES], start + FRAME_BYTES >= len(data)

    async def submit(self, _replica_id: str, stream_id: str, batch: Sequence[Request]) -> None:
        await self._engine.submit(stream_id, batch)

    async def abort(self, _replica_id: str, request_ids: Sequence[str]) -> None:
        await self._engine.abort(request_ids)

    async def stats(self, _replica_id: str) -> EngineStats:
        return await self._engine.stats()

    async def report_backlog(self, _replica_id: str, router_id: str, sequences: float) -> None:
        self._backlog.report(router_id, sequences)
