"""Which models there are."""

import time
from typing import Any

from fastapi import APIRouter, Request

from deployments.router.dispatcher import Dispatcher
from deployments.router.errors import UnavailableError
from serve_app.api.core.models import find_dispatcher

routes = APIRouter()

_STARTED = int(time.time())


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
