"""All of one router's models: what the HTTP API is given, and all that it may know of the service."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import chain, count
from typing import NamedTuple, TypeVar

from prometheus_client import Metric

from deployments.router.accounts import Accounts, Key, Use
from deployments.router.dispatcher import Dispatcher
from deployments.router.metrics import (
    KeyMeter,
    exposition,
    replica_counters,
    replica_gauges,
    stale_keys_gauge,
    waiting_gauge,
)
from deployments.router.replica_client import ReplicaClient
from gemma_engine.types import EngineStats

ANSWER_TIMEOUT_S = 3.0  # a frozen replica must not hold up a scrape
BACKLOG_PERIOD_S = 1.0
USE_PERIOD_S = 1.0

T = TypeVar("T")


class Counts(NamedTuple):
    """The counters of one router or replica."""

    version: int
    families: list[Metric]


# By the id of whoever counted. The dead stay in it, since a sum that fell would be read as a counter's reset.
Ledger = dict[str, Counts]


class Report(NamedTuple):
    ledger: Ledger
    gauges: list[Metric]


class Fleet:
    """`tell_routers` calls `exchange` on every router, this one included. A lone router needs none."""

    def __init__(
        self,
        dispatchers: Iterable[Dispatcher],
        tell_routers: Callable[[Ledger], Awaitable[list[Report]]] | None = None,
    ) -> None:
        self.dispatchers = {dispatcher.name: dispatcher for dispatcher in dispatchers}
        self.accounts = Accounts()
        self.key_meter = KeyMeter()
        self._has_stale_keys = False
        self._tell_routers = tell_routers
        self._id = uuid.uuid4().hex
        self._ledger: Ledger = {}
        self._versions = count()

    def note_keys(self, is_stale: bool) -> None:
        self._has_stale_keys = is_stale

    def exchange(self, ledger: Ledger) -> Report:
        dispatchers = self.dispatchers.values()
        families = [family for each in dispatchers for family in each.meter.collect()]
        own = Counts(next(self._versions), families + self.key_meter.collect())
        self._merge(ledger | {self._id: own})
        waiting = [waiting_gauge(each.name, len(each.batcher)) for each in dispatchers]
        return Report(dict(self._ledger), [*waiting, stale_keys_gauge(self._has_stale_keys)])

    async def share_use(self, tell_routers: Callable[[str, Mapping[Key, Use]], Awaitable[object]]) -> None:
        """For ever. `tell_routers` calls `hear_use` on every router, so that a key's limits hold over all."""
        while True:
            await asyncio.sleep(USE_PERIOD_S)
            if uses := self.accounts.tell():
                await _answers([tell_routers(self._id, uses)])

    def hear_use(self, router_id: str, uses: Mapping[Key, Use]) -> None:
        if router_id != self._id:
            self.accounts.hear(router_id, uses)

    async def metrics(self) -> bytes:
        of_replicas = await asyncio.gather(*map(self._ask_replicas, self.dispatchers.values()))
        reports = (await self._tell_routers({}) if self._tell_routers else []) or [self.exchange({})]
        for report in reports:
            self._merge(report.ledger)
        shown = dict(self._ledger)
        if self._tell_routers:  # so that what is shown outlives this router
            await self._tell_routers(shown)
        counters = (counts.families for counts in shown.values())
        return exposition(chain(*counters, *(report.gauges for report in reports), *of_replicas))

    async def report_backlog(self, dispatcher: Dispatcher) -> None:
        """For ever. Serve's autoscaler asks only the replicas, so they are told what waits here."""
        while True:
            await asyncio.sleep(BACKLOG_PERIOD_S)
            if dispatcher.batcher and (replicas := dispatcher.replicas.ready):
                share = len(dispatcher.batcher) / len(replicas)
                await _answers(replica.link.report_backlog(self._id, share) for replica in replicas)

    async def _ask_replicas(self, dispatcher: Dispatcher) -> list[Metric]:
        async def ask(replica: ReplicaClient) -> EngineStats:
            stats = await replica.link.stats()
            if total := stats.preemptions + stats.loaded_tokens + stats.store_faults:
                counts = Counts(total, replica_counters(dispatcher.name, stats))
                self._merge({f"{dispatcher.name} {replica.id}": counts})
            return stats

        return replica_gauges(dispatcher.name, await _answers(map(ask, dispatcher.replicas.ready)))

    def _merge(self, ledger: Ledger) -> None:
        for id, counts in ledger.items():
            if counts.version > self._ledger.setdefault(id, counts).version:
                self._ledger[id] = counts


async def _answers(calls: Iterable[Awaitable[T]]) -> list[T]:
    limited = (asyncio.wait_for(call, ANSWER_TIMEOUT_S) for call in calls)
    return [
        r for r in await asyncio.gather(*limited, return_exceptions=True) if not isinstance(r, BaseException)
    ]
