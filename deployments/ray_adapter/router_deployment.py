"""The router deployment: the HTTP ingress, which knows no route and no model."""

import asyncio
from collections.abc import Callable
from typing import Any

from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.ray_adapter.serve_link import call_unattached, follow_replicas
from deployments.router.batcher import BatchLimits
from deployments.router.dispatcher import Dispatcher
from deployments.router.fleet import ANSWER_TIMEOUT_S, Fleet
from deployments.router.listener import Listener, bind
from deployments.settings import Batching, Settings

AppFactory = Callable[[Fleet, Settings], ASGIApp]


@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, handles: list[DeploymentHandle], create_app: AppFactory
    ) -> None:
        """`handles` has one deployment for each of `settings.models`."""
        self._settings = settings
        self._create_app = create_app
        self._listener: Listener | None = None
        dispatchers = [Dispatcher(model, settings) for model in settings.models]
        self._fleet = Fleet(dispatchers, self._ask_routers if settings.routers > 1 else None)
        self._reporters = []
        for model, dispatcher, handle in zip(settings.models, dispatchers, handles, strict=True):
            follow_replicas(handle, dispatcher)
            if model.autoscaling:
                self._reporters.append(asyncio.create_task(self._fleet.report_backlog(dispatcher)))

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        app = self._create_app(self._fleet, self._settings)
        if self._settings.listen:
            self._listener = Listener(app, bind(self._settings.listen))
        return app

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this, with no restart, when `user_config` changes. Keys left out are as in `args`."""
        started_with = self._settings.model_dump(include=set(Batching.model_fields))
        batching = Batching.model_validate(started_with | user_config)
        for dispatcher in self._fleet.dispatchers.values():
            dispatcher.batcher.limits = BatchLimits(batching.batch_size, batching.batch_wait_ms / 1000)
            dispatcher.on_room()

    async def counts(self) -> list[Metric]:
        return self._fleet.counts()

    async def drain(self) -> None:
        """Stop listening, and finish what has been admitted. Behind Serve's proxy, Serve does this."""
        if self._listener:
            await self._listener.close()

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        await self.drain()

    async def _ask_routers(self) -> list[list[Metric]]:
        me = serve.get_replica_context()
        routers = serve.get_deployment_handle(me.deployment, me.app_name)
        # A router that does not answer fails the scrape: a sum without it would look like a counter's reset.
        return await call_unattached(routers.broadcast, "counts").results_async(timeout_s=ANSWER_TIMEOUT_S)
