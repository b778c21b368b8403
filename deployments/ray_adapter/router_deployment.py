"""The router deployment: the HTTP ingress, which knows no route and no model."""

import asyncio
import gc
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.ray_adapter import internals
from deployments.ray_adapter.backpressure import Backpressure
from deployments.ray_adapter.serve_link import call_unattached, follow_replicas
from deployments.router.accounts import Key, Use
from deployments.router.batcher import BatchLimits
from deployments.router.dispatcher import Dispatcher
from deployments.router.fleet import ANSWER_TIMEOUT_S, Fleet, Ledger, Report
from deployments.router.listener import Listener, bind
from deployments.settings import Batching, Settings

AppFactory = Callable[[Fleet, Settings], ASGIApp]

SWITCH_INTERVAL_S = 0.001  # the longest that the loop waits for a worker thread, each time it needs the GIL
GC_ALLOCATIONS = 50_000  # between collections. At 700, each message's events would be aged as they are read
ABANDON_S = 600.0  # by when Serve has long replaced a router that does not answer

_broadcasts: set[asyncio.Task[list[object]]] = set()


@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, handles: list[DeploymentHandle], create_app: AppFactory
    ) -> None:
        """`handles` has one deployment for each of `settings.models`."""
        internals.listen_on_node_address()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._settings = settings
        self._create_app = create_app
        self._listener: Listener | None = None
        dispatchers = [Dispatcher(model, settings) for model in settings.models]
        self._fleet = Fleet(dispatchers, self._tell_routers if settings.routers > 1 else None)
        self._reporters = []
        for model, dispatcher, handle in zip(settings.models, dispatchers, handles, strict=True):
            follow_replicas(handle, dispatcher)
            if model.autoscaling:
                self._reporters.append(asyncio.create_task(self._fleet.report_backlog(dispatcher)))
        if settings.routers > 1:
            self._reporters.append(asyncio.create_task(self._fleet.share_use(self._tell_use)))

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        app = self._create_app(self._fleet, self._settings)
        if self._settings.listen:
            draining_s = math.ceil(self._settings.request_timeout_s)
            self._listener = Listener(app, bind(self._settings.listen), draining_s)
        gc.set_threshold(GC_ALLOCATIONS)
        gc.freeze()  # a large request sets off full collections, which need not go through all of Ray
        return Backpressure(app)

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this, with no restart, when `user_config` changes. Keys left out are as in `args`."""
        started_with = self._settings.model_dump(include=set(Batching.model_fields))
        batching = Batching.model_validate(started_with | user_config)
        for dispatcher in self._fleet.dispatchers.values():
            dispatcher.batcher.limits = BatchLimits(batching.batch_size, batching.batch_wait_ms / 1000)
            dispatcher.on_room()

    async def exchange(self, ledger: Ledger) -> Report:
        return self._fleet.exchange(ledger)

    async def hear_use(self, router_id: str, uses: Mapping[Key, Use]) -> None:
        self._fleet.hear_use(router_id, uses)

    async def drain(self) -> None:
        """Stop listening, and finish what has been admitted. Behind Serve's proxy, Serve does this."""
        if self._listener:
            await self._listener.close()

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        await self.drain()

    async def _tell_routers(self, ledger: Ledger) -> list[Report]:
        return [report for report in await _broadcast("exchange", ledger) if isinstance(report, Report)]

    async def _tell_use(self, router_id: str, uses: Mapping[Key, Use]) -> None:
        await _broadcast("hear_use", router_id, uses)


async def _broadcast(method: str, *arguments: object) -> list[object]:
    """To every router. An answer may be an exception."""
    me = serve.get_replica_context()
    routers = serve.get_deployment_handle(me.deployment, me.app_name)
    answers = call_unattached(routers.broadcast, method, *arguments)
    # One may be frozen or cut off. The call is then left to end by itself: `internals.method` says why.
    call = asyncio.create_task(answers.results_async(timeout_s=ABANDON_S, return_exceptions=True))
    _broadcasts.add(call)
    call.add_done_callback(_forget)
    await asyncio.wait([call], timeout=ANSWER_TIMEOUT_S)
    return call.result() if call.done() else []


def _forget(call: asyncio.Task[list[object]]) -> None:
    _broadcasts.remove(call)
    if not call.cancelled():
        call.exception()  # or asyncio would log it
