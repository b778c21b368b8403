"""The router deployment: the HTTP ingress, which knows no route and no model."""

from collections.abc import Callable, Mapping

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.router.batcher import BatchLimits
from deployments.router.listener import Listener, bind
from deployments.router.pool import ModelPool
from deployments.router.serve_link import follow_replicas
from deployments.settings import Settings

AppFactory = Callable[[Mapping[str, ModelPool]], ASGIApp]


@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, handles: list[DeploymentHandle], create_app: AppFactory
    ) -> None:
        """`handles` has one deployment for each of `settings.models`."""
        self._settings = settings
        self._create_app = create_app
        self._listener: Listener | None = None
        self._pools: dict[str, ModelPool] = {}
        limits = BatchLimits(settings.batch_size, settings.batch_wait_ms / 1000)
        for model, handle in zip(settings.models, handles, strict=True):
            pool = ModelPool(model.served_name, limits, model.max_batch, settings.max_queue)
            self._pools[pool.name] = pool
            follow_replicas(handle, pool)

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        app = self._create_app(self._pools)
        if self._settings.listen:
            self._listener = Listener(app, bind(self._settings.listen))
        return app

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        if self._listener:
            await self._listener.close()
