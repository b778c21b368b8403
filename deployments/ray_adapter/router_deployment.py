"""The router deployment: the HTTP ingress, which knows no route and no model."""

import asyncio
import gc
import math
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.logs import forward_logs
from deployments.ray_adapter import internals
from deployments.ray_adapter.backpressure import Backpressure
from deployments.ray_adapter.model_applications import application_name, deployment_name
from deployments.ray_adapter.serve_link import call_unattached, follow_replicas
from deployments.router.dispatcher import Dispatcher
from deployments.router.fleet import ANSWER_TIMEOUT_S, Fleet
from deployments.router.listener import Listener, bind
from deployments.router.roster import Roster
from deployments.settings import Batching, Settings
from deployments.table import RouterReport, Table

AppFactory = Callable[[Fleet], ASGIApp]

SWITCH_INTERVAL_S = 0.001  # the longest that the loop waits for a worker thread, each time it needs the GIL
GC_ALLOCATIONS = 50_000  # between collections. At 700, each message's events would be aged as they are read
SUPERVISOR_TIMEOUT_S = 5.0
ABANDON_S = 600.0  # by when Serve has long replaced a router that does not answer

_broadcasts: set[asyncio.Task[None]] = set()


@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, supervisor: DeploymentHandle, create_app: AppFactory
    ) -> None:
        """Its models, and the settings that can change as it runs, come from the supervisor."""
        internals.listen_on_node_address()
        forward_logs("router")
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._create_app = create_app
        self._listener: Listener | None = None
        self._exchange = internals.method(supervisor, "exchange")
        self._roster = Roster(settings, _connect)
        self._fleet = Fleet(self._roster, _run_on_routers if settings.routers > 1 else None)
        chores = [self._roster.keep_in_step(self._tell_supervisor), self._fleet.report_backlogs()]
        chores += [self._fleet.share_use()] if settings.routers > 1 else []
        self._chores = list(map(asyncio.create_task, chores))

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        app = self._create_app(self._fleet)
        await self._roster.has_table.wait()
        settings = self._roster.settings
        if settings.listen:
            self._listener = Listener(app, bind(settings.listen), math.ceil(settings.request_timeout_s))
        gc.set_threshold(GC_ALLOCATIONS)
        gc.freeze()  # a large request sets off full collections, which need not go through all of Ray
        return Backpressure(app)

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this, with no restart, when `user_config` changes. Keys left out are as in `args`."""
        self._roster.override(Batching.model_validate(user_config).model_dump(exclude_unset=True))

    async def run(self, method: Callable[..., object], *arguments: object) -> object:
        return method(self._fleet, *arguments)

    async def drain(self) -> None:
        """Stop listening, and finish what has been admitted. Behind Serve's proxy, Serve does this."""
        if self._listener:
            await self._listener.close()

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        await self.drain()

    async def _tell_supervisor(self, report: RouterReport) -> Table | None:
        response = call_unattached(self._exchange.remote, report)
        try:
            async with asyncio.timeout(SUPERVISOR_TIMEOUT_S):
                return await response
        except BaseException:
            response.cancel()
            raise


def _connect(dispatcher: Dispatcher, stack: ExitStack) -> None:
    generation = dispatcher.entry.generation
    application = application_name(serve.get_replica_context().app_name, generation.id)
    follow_replicas(internals.new_handle(deployment_name(generation.model), application), dispatcher, stack)


async def _run_on_routers(method: Callable[..., object], *arguments: object) -> list[object]:
    me = serve.get_replica_context()
    routers = serve.get_deployment_handle(me.deployment, me.app_name)
    answers: list[object] = []

    async def collect(answer: Awaitable[object]) -> None:
        answers.append(await answer)

    async def ask_all() -> None:
        async with asyncio.timeout(ABANDON_S):
            broadcast = call_unattached(routers.broadcast, "run", method, *arguments)
            await asyncio.gather(
                *map(collect, await internals.each_answer(broadcast)), return_exceptions=True
            )

    # One may be frozen or cut off. The call is then left to end by itself: `internals.method` says why.
    call = asyncio.create_task(ask_all())
    _broadcasts.add(call)
    call.add_done_callback(_forget)
    await asyncio.wait([call], timeout=ANSWER_TIMEOUT_S)
    return list(answers)


def _forget(call: asyncio.Task[None]) -> None:
    _broadcasts.remove(call)
    if not call.cancelled():
        call.exception()  # or asyncio would log it
