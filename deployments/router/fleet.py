"""All of one router's models: what the HTTP API is given, and all that it may know of the service."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from typing import TypeVar

from prometheus_client import Metric

from deployments.router.dispatcher import Dispatcher
from deployments.router.metrics import exposition, replica_metrics

ANSWER_TIMEOUT_S = 3.0  # a frozen replica must not hold up a scrape
BACKLOG_PERIOD_S = 1.0

T = TypeVar("T")


class Fleet:
    """`ask_routers` gives the `counts` of every router, this one included. A lone router needs none."""

    def __init__(
        self,
        dispatchers: Iterable[Dispatcher],
        ask_routers: Callable[[], Awaitable[list[list[Metric]]]] | None = None,
    ) -> None:
        self.dispatchers = {dispatcher.name: dispatcher for dispatcher in dispatchers}
        self._ask_routers = ask_routers
        self._id = uuid.uuid4().hex

    def counts(self) -> list[Metric]:
        return [
            family
            for dispatcher in self.dispatchers.values()
            for family in dispatcher.meter.collect(len(dispatcher.batcher))
        ]

    async def metrics(self) -> bytes:
        routers = await self._ask_routers() if self._ask_routers else [self.counts()]
        replicas = await asyncio.gather(*map(_ask_replicas, self.dispatchers.values()))
        return exposition(chain(*routers, *replicas))

    async def report_backlog(self, dispatcher: Dispatcher) -> None:
        """For ever. Serve's autoscaler asks only the replicas, so they are told what waits here."""
        while True:
            await asyncio.sleep(BACKLOG_PERIOD_S)
            if dispatcher.batcher and (replicas := dispatcher.replicas.ready):
                share = len(dispatcher.batcher) / len(replicas)
                await _answers(replica.link.report_backlog(self._id, share) for replica in replicas)


async def _ask_replicas(dispatcher: Dispatcher) -> list[Metric]:
    return replica_metrics(
        dispatcher.name, await _answers(replica.link.stats() for replica in dispatcher.replicas.ready)
    )


async def _answers(calls: Iterable[Awaitable[T]]) -> list[T]:
    limited = (asyncio.wait_for(call, ANSWER_TIMEOUT_S) for call in calls)
    return [
        r for r in await asyncio.gather(*limited, return_exceptions=True) if not isinstance(r, BaseException)
    ]
