"""Which models there are."""

import time
from typing import Any

from fastapi import APIRouter, Request

from deployments.router.errors import UnavailableError
from deployments.router.pool import ModelPool
from serve_app.api.errors import ApiError

routes = APIRouter()

_STARTED = int(time.time())


def find_pool(request: Request, name: str | None) -> ModelPool:
    pools = request.app.state.fleet.pools
    if name in pools:
        return pools[name]
    if not name and len(pools) == 1:
        return next(iter(pools.values()))
    if not name:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(pools)}", "model")
    message = f"there is no model {name[:200]!r} here; choose among: {', '.join(pools)}"
    raise ApiError(404, message, "model", "model_not_found")


@routes.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_describe(pool) for pool in request.app.state.fleet.pools.values()]}


@routes.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> dict[str, Any]:
    return _describe(find_pool(request, name))


def _describe(pool: ModelPool) -> dict[str, Any]:
    entry = {"id": pool.name, "object": "model", "created": _STARTED, "owned_by": "gemma-serve"}
    try:
        card = pool.card
    except UnavailableError:
        return entry
    return entry | {"max_model_len": card.context, "precision": card.precision, "kernels": card.kernels}
