"""Which models there are."""

import time
from typing import Any

from fastapi import APIRouter, Request

from serve_app.api.core.dates import today_for
from serve_app.api.core.models import ListedModel, listed_models, look_up

routes = APIRouter()

_STARTED = int(time.time())


@routes.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {
        "object": "list",
        "data": [_describe(request, model) for model in listed_models(request).values()],
    }


@routes.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> dict[str, Any]:
    return _describe(request, look_up(request, name))


def _describe(request: Request, model: ListedModel) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "gemma-serve",
        "today": today_for(request).isoformat(),
    }
    if model.adapter_key:
        entry["parent"] = model.dispatcher.name
    if not (card := model.card):
        return entry
    if card.embedder and card.task == "embeddings":
        entry |= {"dimensions": card.embedder.dimensions, "prompts": dict(card.embedder.prompts)}
    if senses := [name for name, tower in (("image", card.tower), ("audio", card.audio_tower)) if tower]:
        entry["input_modalities"] = ["text", *senses]
    return entry | {"max_model_len": card.context, "precision": card.precision, "kernels": card.kernels}
