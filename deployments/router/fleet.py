"""All of one router's models: what the HTTP API is given, and all that it may know of the service."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from typing import TypeVar

from prometheus_client import Metric

from deployments.router.metrics import exposition, replica_metrics
from deployments.router.pool import ModelPool

ANSWER_TIMEOUT_S = 3.0  # a frozen replica must not hold up a scrape
BACKLOG_PERIOD_S = 1.0

T = TypeVar("T")


class Fleet:
    """`ask_routers` gives the `counts` of every router, this one included. A lone router needs none."""

    def __init__(
        self,
        pools: Iterable[ModelPool],
        ask_routers: Callable[[], Awaitable[list[list[Metric]]]] | None = None,
    ) -> None:
        self.pools = {pool.name: pool for pool in pools}
        self._ask_routers = ask_routers
        self._id = uuid.uuid4().hex

    def counts(self) -> list[Metric]:
        return [family for pool in self.pools.values() for family in pool.meter.collect(len(pool.batcher))]

    async def metrics(self) -> bytes:
        routers = await self._ask_routers() if self._ask_routers else [self.counts()]
        replicas = await asyncio.gather(*map(_ask_replicas, self.pools.values()))
        return exposition(chain(*routers, *replicas))

    async def report_backlog(self, pool: ModelPool) -> None:
        """For ever. Serve's autoscaler asks only the replicas, so they are told what waits here."""
        while True:
            await asyncio.sleep(BACKLOG_PERIOD_S)
            if pool.batcher and (workers := pool.roster.ready):
                share = len(pool.batcher) / len(workers)
                await _answers(worker.link.report_backlog(self._id, share) for worker in workers)


async def _ask_replicas(pool: ModelPool) -> list[Metric]:
    return replica_metrics(pool.name, await _answers(worker.link.stats() for worker in pool.roster.ready))


async def _answers(calls: Iterable[Awaitable[T]]) -> list[T]:
    limited = (asyncio.wait_for(call, ANSWER_TIMEOUT_S) for call in calls)
    return [
        r for r in await asyncio.gather(*limited, return_exceptions=True) if not isinstance(r, BaseException)
    ]
