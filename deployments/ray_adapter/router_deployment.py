"""The router deployment: the HTTP ingress, which knows no route and no model."""

import asyncio
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.ray_adapter import internals
from deployments.ray_adapter.backpressure import Backpressure
from deployments.ray_adapter.serve_link import call_unattached, follow_replicas
from deployments.router.batcher import BatchLimits
from deployments.router.dispatcher import Dispatcher
from deployments.router.fleet import ANSWER_TIMEOUT_S, Fleet, Ledger, Report
from deployments.router.listener import Listener, bind
from deployments.settings import Batching, Settings

AppFactory = Callable[[Fleet, Settings], ASGIApp]


@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, handles: list[DeploymentHandle], create_app: AppFactory
    ) -> None:
        """`handles` has one deployment for each of `settings.models`."""
        internals.listen_on_node_address()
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

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        app = self._create_app(self._fleet, self._settings)
        if self._settings.listen:
            self._listener = Listener(app, bind(self._settings.listen))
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

    async def drain(self) -> None:
        """Stop listening, and finish what has been admitted. Behind Serve's proxy, Serve does this."""
        if self._listener:
            await self._listener.close()

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        await self.drain()

    async def _tell_routers(self, ledger: Ledger) -> list[Report]:
        me = serve.get_replica_context()
        routers = serve.get_deployment_handle(me.deployment, me.app_name)
        answers = call_unattached(routers.broadcast, "exchange", ledger)
        try:
            reports = await answers.results_async(timeout_s=ANSWER_TIMEOUT_S, return_exceptions=True)
        except TimeoutError:  # one is frozen or cut off, so the ledger is a little behind
            return []
        return [report for report in reports if isinstance(report, Report)]
