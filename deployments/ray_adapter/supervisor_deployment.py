"""The supervisor's deployment. Its `user_config` is the lineup that is wanted."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ray import serve
from ray.serve.schema import ApplicationStatus

from deployments.lineup import Lineup
from deployments.logs import forward_logs
from deployments.ray_adapter import internals
from deployments.ray_adapter.model_applications import ModelApplications
from deployments.ray_adapter.replica_deployment import EngineLoader
from deployments.supervisor.supervisor import State, Supervisor
from deployments.table import RouterReport, Table

logger = logging.getLogger(__name__)

PERIOD_S = 1.0
SHORTEST_PERIOD_S = 0.05  # however many routers report


class Outcome(NamedTuple):
    lineup_id: str
    refusal: str | None


class SupervisorDeployment:
    def __init__(self, load: EngineLoader) -> None:
        internals.listen_on_node_address()
        forward_logs("supervisor")
        self._owner = serve.get_replica_context().app_name
        self._applications = ModelApplications(self._owner, load)
        self._supervisor: Supervisor | None = None
        self._table: Table | None = None  # the latest that a successor would know of
        self._is_carried_out = False
        self._has_spare_worker = False  # it saves a model a second in waking, if it is on the same node
        self._has_news = asyncio.Event()

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """It returns at once, since Serve sends it no calls meanwhile."""
        self._wanted = Lineup.model_validate(user_config)
        self._has_news.set()
        if not self._supervisor:
            self._supervisor = Supervisor(self._first_state(), time.monotonic())
            self._task = asyncio.create_task(self._run(self._supervisor))

    async def exchange(self, report: RouterReport) -> Table | None:
        assert self._supervisor
        self._supervisor.hear(report, time.monotonic())
        self._has_news.set()
        return self._table if self._table and self._table.number != report.table_number else None

    async def outcome(self) -> Outcome | None:
        """None while a change is under way."""
        assert self._supervisor
        state = self._supervisor.state
        return Outcome(state.latest_id, state.refusal) if self._supervisor.has_settled else None

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        self._task.cancel()
        own = serve.status().applications.get(self._owner)
        if not own or own.status == ApplicationStatus.DELETING:
            self._applications.delete_all()
            internals.forget(self._owner)

    def _first_state(self) -> State:
        state = internals.recall(self._owner)
        return state if state and self._applications.take_over() else State.first(self._wanted)

    async def _run(self, supervisor: Supervisor) -> None:
        fault = ""
        while True:
            self._has_news.clear()
            try:
                await self._take_turn(supervisor)
                fault = ""
            except Exception as error:
                if repr(error) != fault:
                    logger.exception("Serve has not taken the supervisor's orders. It will try again.")
                fault = repr(error)
            await asyncio.sleep(SHORTEST_PERIOD_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), PERIOD_S)

    async def _take_turn(self, supervisor: Supervisor) -> None:
        if supervisor.has_nothing_to_do(self._wanted) and self._is_carried_out:
            return
        self._is_carried_out = False
        state = supervisor.state
        cluster = await asyncio.to_thread(self._applications.observe, supervisor.is_starting_replicas)
        supervisor.decide(self._wanted, cluster, time.monotonic())
        if state.table is not self._table:
            await asyncio.to_thread(internals.remember, self._owner, state)
            self._table = state.table
        await asyncio.to_thread(self._applications.carry_out, state)
        self._is_carried_out = True
        if supervisor.is_starting_replicas:
            self._has_spare_worker = False
        elif len(cluster.nodes) == 1 and supervisor.has_models_on_demand and not self._has_spare_worker:
            self._has_spare_worker = True
            await asyncio.to_thread(internals.prestart_worker)
