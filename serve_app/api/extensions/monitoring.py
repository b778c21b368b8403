"""GET /health and GET /metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.router.errors import UnavailableError

routes = APIRouter()


@routes.get("/health")
async def health(request: Request) -> dict[str, Any]:
    replicas = {
        name: len(dispatcher.replicas.ready)
        for name, dispatcher in request.app.state.fleet.dispatchers.items()
    }
    if missing := [name for name, count in replicas.items() if not count]:
        raise UnavailableError(f"no replica is ready for: {', '.join(missing)}")
    return {"status": "ok", "replicas": replicas}


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(await request.app.state.fleet.metrics(), media_type="text/plain; version=0.0.4")
