"""All of one router's models: what the HTTP API is given, and all that it may know of the service."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import chain, count
from typing import Any, NamedTuple, TypeVar

from prometheus_client import Metric

from deployments.router.accounts import Accounts, Key, Use
from deployments.router.dispatcher import Dispatcher
from deployments.router.metrics import (
    KeyMeter,
    Meter,
    exposition,
    replica_gauges,
    stale_keys_gauge,
    waiting_gauge,
)
from deployments.router.replica_client import ReplicaClient
from deployments.router.roster import Roster
from deployments.router.status import OpenRequest, RequestStatus, Status, model_status
from gemma_engine.types import EngineStats

ANSWER_TIMEOUT_S = 3.0  # a frozen replica must not hold up a scrape
BACKLOG_PERIOD_S = 1.0
USE_PERIOD_S = 1.0

T = TypeVar("T")


class Counts(NamedTuple):
    """The counters of one router."""

    version: int
    families: list[Metric]


# By the router's id. The dead stay in it, since a sum that fell would be read as a counter's reset.
Ledger = dict[str, Counts]


class Report(NamedTuple):
    ledger: Ledger
    gauges: list[Metric]


class Fleet:
    """`run_on_routers` calls a method of this class on every router, this one too, and gives the answers.

    It leaves out those that are late. If it gives none, this router answers alone, as a lone one does.
    """

    def __init__(
        self, roster: Roster, run_on_routers: Callable[..., Awaitable[list[Any]]] | None = None
    ) -> None:
        self.roster = roster
        self.accounts = Accounts()
        self.key_meter = KeyMeter()
        self.requests: dict[str, OpenRequest] = {}  # by the id that `status` shows
        self._has_stale_keys = False
        self._run_on_routers = run_on_routers
        self._id = roster.router_id
        self._ledger: Ledger = {}
        self._versions = count()

    def note_keys(self, is_stale: bool) -> None:
        self._has_stale_keys = is_stale

    async def share_use(self) -> None:
        """For ever, so that a key's limits hold over all routers."""
        while True:
            await asyncio.sleep(USE_PERIOD_S)
            if uses := self.accounts.tell():
                await _answers([self._on_all(Fleet._hear_use, self._id, uses)])

    async def metrics(self) -> bytes:
        names = dict.fromkeys(each.name for each in self.roster.dispatchers.values())
        of_replicas = await asyncio.gather(*map(self._replica_gauges, names))
        reports = await self._on_all(Fleet._exchange, {})
        for report in reports:
            self._merge(report.ledger)
        shown = dict(self._ledger)
        await self._on_all(Fleet._exchange, shown)  # so that what is shown outlives this router
        counters = (counts.families for counts in shown.values())
        return exposition(chain(*counters, *(report.gauges for report in reports), *of_replicas))

    async def status(self) -> Status:
        dispatchers = list(self.roster.dispatchers.values())
        answers = await asyncio.gather(*map(_ask_for_stats, dispatchers))
        requests = chain(*await self._on_all(Fleet._own_requests))
        return Status(
            models=list(map(model_status, dispatchers, answers)),
            requests=sorted(requests, key=lambda request: -request.age_s),
            is_changing=self.roster.table.is_changing,
            refusal=self.roster.table.refusal,
        )

    async def cancel(self, id: str) -> bool:
        """False if no router has that request."""
        return any(await self._on_all(Fleet._cancel_own, id))

    async def report_backlogs(self) -> None:
        """For ever. Serve's autoscaler asks only the replicas, so they are told what waits here."""
        while True:
            await asyncio.sleep(BACKLOG_PERIOD_S)
            await _answers(
                replica.link.report_backlog(self._id, len(each.batcher) / len(each.replicas.ready))
                for each in self.roster.dispatchers.values()
                if each.model.autoscaling and each.batcher
                for replica in each.replicas.ready
            )

    async def _on_all(self, method: Callable[..., T], *arguments: object) -> list[T]:
        answers = await self._run_on_routers(method, *arguments) if self._run_on_routers else []
        return answers or [method(self, *arguments)]

    def _exchange(self, ledger: Ledger) -> Report:
        families = [family for meter in self.roster.meters.values() for family in meter.collect()]
        own = Counts(next(self._versions), families + self.key_meter.collect())
        self._merge(ledger | {self._id: own})
        waiting = [waiting_gauge(each.name, len(each.batcher)) for each in self.roster.dispatchers.values()]
        return Report(dict(self._ledger), [*waiting, stale_keys_gauge(self._has_stale_keys)])

    def _hear_use(self, router_id: str, uses: Mapping[Key, Use]) -> None:
        if router_id != self._id:
            self.accounts.hear(router_id, uses)

    def _own_requests(self) -> list[RequestStatus]:
        return [request.status() for request in self.requests.values()]

    def _cancel_own(self, id: str) -> bool:
        if request := self.requests.get(id):
            request.cancel()
        return request is not None

    async def _replica_gauges(self, name: str) -> list[Metric]:
        """Of all the generations with that name."""
        dispatchers = (each for each in self.roster.dispatchers.values() if each.name == name)
        scrapes = (_scrape(replica, each.meter) for each in dispatchers for replica in each.replicas.ready)
        return replica_gauges(name, await _answers(scrapes))

    def _merge(self, ledger: Ledger) -> None:
        for id, counts in ledger.items():
            if counts.version > self._ledger.setdefault(id, counts).version:
                self._ledger[id] = counts


async def _scrape(replica: ReplicaClient, meter: Meter) -> EngineStats:
    meter.count_increments(await replica.link.take_increments())
    return await replica.link.stats()


async def _ask_for_stats(dispatcher: Dispatcher) -> list[tuple[ReplicaClient, EngineStats]]:
    async def ask(replica: ReplicaClient) -> tuple[ReplicaClient, EngineStats]:
        return replica, await replica.link.stats()

    return await _answers(map(ask, dispatcher.replicas.ready))


async def _answers(calls: Iterable[Awaitable[T]]) -> list[T]:
    limited = (asyncio.wait_for(call, ANSWER_TIMEOUT_S) for call in calls)
    return [
        r for r in await asyncio.gather(*limited, return_exceptions=True) if not isinstance(r, BaseException)
    ]
