"""The model deployment: a thin asynchronous shell around one engine thread."""

import logging
import os
import pickle
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import TYPE_CHECKING

from deployments.engine_thread import EngineThread
from deployments.settings import ModelSettings
from gemma_engine.spec import ModelCard, Request

if TYPE_CHECKING:
    from gemma_engine import Engine

logger = logging.getLogger("ray.serve")

# Serve's gRPC transport refuses messages over 4 MiB, and the logprobs of a long prompt can be larger.
FRAME_BYTES = 1 << 20

EngineLoader = Callable[[ModelSettings], "Engine"]


def load_engine(settings: ModelSettings) -> "Engine":
    from gemma_engine import Engine  # imports JAX, which only a replica's process may do

    return Engine.load(settings.model, **asdict(settings.engine_options))


class Replica:
    """The far end of a `ServeLink`. Each call starts with the id of the replica, for `PinnedRouter`."""

    async def __init__(self, settings: ModelSettings, load: EngineLoader) -> None:  # type: ignore[misc]
        self._engine = EngineThread(lambda: load(settings), on_failure=_exit)
        await self._engine.describe()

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


def _exit(error: Exception) -> None:
    """A failed step has destroyed the cache. Exiting tells the routers at once, and Serve replaces us."""
    logger.critical("The engine failed, so this replica exits.", exc_info=error)
    for handler in logger.handlers:
        handler.flush()
    os._exit(1)
