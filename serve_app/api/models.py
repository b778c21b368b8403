"""Which models there are."""

import time
from typing import Any

from fastapi import APIRouter, Request

from deployments.router.dispatcher import Dispatcher
from deployments.router.errors import UnavailableError
from serve_app.api.errors import ApiError

routes = APIRouter()

_STARTED = int(time.time())


def find_dispatcher(request: Request, name: str | None) -> Dispatcher:
    dispatchers = request.app.state.fleet.dispatchers
    if name in dispatchers:
        return dispatchers[name]
    if not name and len(dispatchers) == 1:
        return next(iter(dispatchers.values()))
    if not name:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(dispatchers)}", "model")
    message = f"there is no model {name[:200]!r} here; choose among: {', '.join(dispatchers)}"
    raise ApiError(404, message, "model", "model_not_found")


@routes.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {
        "object": "list",
        "data": [_describe(dispatcher) for dispatcher in request.app.state.fleet.dispatchers.values()],
    }


@routes.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> dict[str, Any]:
    return _describe(find_dispatcher(request, name))


def _describe(dispatcher: Dispatcher) -> dict[str, Any]:
    entry = {"id": dispatcher.name, "object": "model", "created": _STARTED, "owned_by": "gemma-serve"}
    try:
        card = dispatcher.card
    except UnavailableError:
        return entry
    return entry | {"max_model_len": card.context, "precision": card.precision, "kernels": card.kernels}
