"""The models of one router, kept in step with the supervisor's table."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any

from deployments.router.dispatcher import Dispatcher
from deployments.router.metrics import Meter
from deployments.settings import LiveSettings, Settings
from deployments.table import Entry, RouterReport, Table

logger = logging.getLogger(__name__)

REPORT_PERIOD_S = 1.0
CHANGING_PERIOD_S = 0.2  # a change takes a few rounds

# Gives a dispatcher links to its generation's replicas, until the stack is closed.
Connect = Callable[[Dispatcher, ExitStack], None]
# Gives the table, if it is not the one that the report is of.
TellSupervisor = Callable[[RouterReport], Awaitable[Table | None]]


class Roster:
    def __init__(self, settings: Settings, connect: Connect) -> None:
        self.router_id = uuid.uuid4().hex
        self.settings = settings
        self.table = Table(0, settings, {})
        self.dispatchers: dict[str, Dispatcher] = {}  # by the generation's id
        self.routed: dict[str, Dispatcher] = {}  # by the model's name
        self.meters: dict[str, Meter] = {}  # by name too. They outlive their models, so that no counter falls
        self.has_table = asyncio.Event()
        self._connect = connect
        self._connections: dict[str, ExitStack] = {}
        self._overrides: dict[str, Any] = {}
        self._has_news = asyncio.Event()

    def override(self, settings: dict[str, Any]) -> None:
        """These then hold, whatever the table says."""
        self._overrides = settings
        self._apply(self.table)

    def follow(self, table: Table) -> None:
        self._apply(table)
        self.has_table.set()

    def report(self) -> RouterReport:
        loads = {id: dispatcher.load for id, dispatcher in self.dispatchers.items()}
        return RouterReport(self.router_id, self.table.number, loads)

    async def keep_in_step(self, tell_supervisor: TellSupervisor) -> None:
        """For ever. While the supervisor is away, the router goes on with the table that it has."""
        is_away = False
        while True:
            self._has_news.clear()
            try:
                if table := await tell_supervisor(self.report()):
                    self.follow(table)
                    self._has_news.set()  # so that the supervisor hears of that at once
                is_away = False
            except Exception as error:
                if self.has_table.is_set() and not is_away:
                    logger.warning("The supervisor does not answer, so models cannot change: %r", error)
                is_away = True
            is_hurried = self.table.is_changing or not self.has_table.is_set()
            with suppress(TimeoutError):
                async with asyncio.timeout(CHANGING_PERIOD_S if is_hurried else REPORT_PERIOD_S):
                    await self._has_news.wait()

    def _apply(self, table: Table) -> None:
        self.table = table
        live = {name: getattr(table.settings, name) for name in LiveSettings.model_fields}
        self.settings = self.settings.model_copy(update=live | self._overrides)
        for id in self.dispatchers.keys() - table.entries.keys():
            self.dispatchers.pop(id).close()
            self._connections.pop(id).close()
        for id, entry in table.entries.items():
            if id not in self.dispatchers:
                self._add(entry)
            self.dispatchers[id].follow(entry, self.settings, table.number)
        routed = (self.dispatchers[id] for id, entry in table.entries.items() if entry.is_routed)
        self.routed = {dispatcher.name: dispatcher for dispatcher in routed}

    def _add(self, entry: Entry) -> None:
        name = entry.generation.name
        meter = self.meters[name] = self.meters.get(name) or Meter(name)
        dispatcher = Dispatcher(entry, self.table.number, self.settings, meter, self._has_news.set)
        self.dispatchers[entry.generation.id] = dispatcher
        self._connections[entry.generation.id] = connection = ExitStack()
        self._connect(dispatcher, connection)
