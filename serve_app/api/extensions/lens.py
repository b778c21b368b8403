"""GET /v1/lens: what can be watched and edited."""

from typing import Any

from fastapi import APIRouter, Request

from serve_app.api.core.lens import MAX_CELLS
from serve_app.api.core.models import find_model

routes = APIRouter()


@routes.get("/v1/lens")
async def describe(request: Request, model: str | None = None) -> dict[str, Any]:
    served = await find_model(request, model, task=None)
    if not (lens := served.card.lens):
        return {"model": served.name, "enabled": False}
    jacobian = {"model": lens.jacobian_model, "layers": lens.jacobian_layers, "texts": lens.jacobian_texts}
    return {
        "model": served.name,
        "enabled": True,
        "layers": lens.num_layers,
        "band": lens.band,
        "jacobian": jacobian if lens.jacobian_layers else None,
        "max_cells": MAX_CELLS,
    }
