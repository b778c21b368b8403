"""How Ollama's clients find the server and its models."""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from deployments.router.dispatcher import Dispatcher
from gemma_engine.core.card import ModelCard
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.errors import ApiError
from serve_app.api.core.models import LATEST, ListedModel, find_model, listed_models, look_up
from serve_app.api.core.schema import Schema

routes = APIRouter()

PROTOCOL_VERSION = "0.13.0"  # of the Ollama whose fields these routes have. Clients compare it with theirs
NEVER = "2999-01-01T00:00:00Z"
LONGEST_IDLE_S = 1e10  # that a date can show

_STARTED = datetime.now(UTC).isoformat()


class NameBody(Schema):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


@routes.get("/version")
async def version() -> dict[str, str]:
    return {"version": PROTOCOL_VERSION}


@routes.get("/tags")
async def tags(request: Request) -> dict[str, Any]:
    return {"models": list(map(_entry, listed_models(request).values()))}


@routes.get("/ps")
async def running(request: Request) -> dict[str, Any]:
    entries = (
        _entry(model)
        | {"expires_at": _expiry(model.dispatcher), "size_vram": 0, "context_length": card.context}
        for model in listed_models(request).values()
        if model.dispatcher.replicas.ready and (card := model.card)
    )
    return {"models": list(entries)}


@routes.post("/show", openapi_extra=documented(NameBody))
async def show(request: Request) -> dict[str, Any]:
    model = await find_model(request, (await read_body(request, NameBody)).model, task=None)
    card = model.card
    info = {
        "general.architecture": card.family,
        "general.basename": model.name,
        "general.parameter_count": card.num_parameters,
        f"{card.family}.context_length": card.context,
    }
    if card.embedder and card.task == "embeddings":
        info[f"{card.family}.embedding_length"] = card.embedder.dimensions
    sampling = card.defaults.sampling
    parameters = {"num_ctx": card.context} | vars(sampling)
    return {
        "details": _details(model.dispatcher.name if card.adapter else "", card),
        "model_info": info,
        "capabilities": _capabilities(card),
        "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items()),
        "template": "{{ .Prompt }}",  # as Ollama shows it for a model whose format is not a Go template
        "modified_at": _STARTED,
    }


@routes.post("/pull", openapi_extra=documented(NameBody))
async def pull(request: Request) -> Response:
    """Some apps pull before they chat. A model that is served is there, and no other can be fetched."""
    look_up(request, (await read_body(request, NameBody)).model)
    return Response(b'{"status":"success"}\n', media_type="application/json")


@routes.api_route("/{route:path}", methods=["POST", "DELETE"], include_in_schema=False)
async def manage(route: str) -> None:
    raise ApiError(404, "this server has no such route of Ollama's: its operator chooses the models")


def _entry(model: ListedModel) -> dict[str, Any]:
    """Of a model that has never been loaded, only the name is known."""
    name = model.name if ":" in model.name else model.name + LATEST
    card = model.card
    identity = card.fingerprint if card else f"{model.dispatcher.entry.generation.id} {model.adapter_key}"
    return {
        "name": name,
        "model": name,
        "modified_at": _STARTED,
        "size": card.weight_bytes if card else 0,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(model.dispatcher.name if model.adapter_key else "", card),
    } | ({"capabilities": _capabilities(card)} if card else {})


def _expiry(dispatcher: Dispatcher) -> str:
    if not dispatcher.model.on_demand:
        return NEVER
    seconds = min(dispatcher.model.idle_s, LONGEST_IDLE_S) - dispatcher.demand.idle_s
    return (datetime.now(UTC) + timedelta(seconds=max(0, seconds))).isoformat()


def _details(parent: str, card: ModelCard | None) -> dict[str, Any]:
    # Whatever its files were, it runs from weights that are packed anew.
    details = {"parent_model": parent, "format": "gemma-serve"}
    if not card:
        return details | {"family": "", "families": [], "parameter_size": "", "quantization_level": ""}
    millions = card.num_parameters / 1e6
    return details | {
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.0f}M",
        "quantization_level": card.precision.upper(),
    }


def _capabilities(card: ModelCard) -> list[str]:
    """A grammar lets any model that can chat call tools."""
    if card.embedder:
        return ["embedding"] if card.task == "embeddings" else []
    tokenizer = card.tokenizer
    has = {
        "tools": tokenizer.chat_format,
        "thinking": tokenizer.thoughts,
        "vision": card.tower,
        "audio": card.audio_tower,
    }
    return ["completion", *(name for name, part in has.items() if part)]
