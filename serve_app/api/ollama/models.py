"""How Ollama's clients find the server and its models."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from deployments.router.errors import UnavailableError
from gemma_engine.core.card import ModelCard
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.errors import ApiError
from serve_app.api.core.models import LATEST, ServedModel, find_model, served_models
from serve_app.api.core.schema import Schema

routes = APIRouter()

PROTOCOL_VERSION = "0.13.0"  # of the Ollama whose fields these routes have. Clients compare it with theirs
NEVER = "2999-01-01T00:00:00Z"

_STARTED = datetime.now(UTC).isoformat()


class NameBody(Schema):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


@routes.get("/version")
async def version() -> dict[str, str]:
    return {"version": PROTOCOL_VERSION}


@routes.get("/tags")
async def tags(request: Request) -> dict[str, Any]:
    return {"models": [_entry(model, card) for model, card in _loaded(request)]}


@routes.get("/ps")
async def running(request: Request) -> dict[str, Any]:
    entries = (
        _entry(model, card) | {"expires_at": NEVER, "size_vram": 0, "context_length": card.context}
        for model, card in _loaded(request)
        if model.dispatcher.replicas.ready
    )
    return {"models": list(entries)}


@routes.post("/show", openapi_extra=documented(NameBody))
async def show(request: Request) -> dict[str, Any]:
    model = find_model(request, (await read_body(request, NameBody)).model, embeds=None)
    card = model.card
    info = {
        "general.architecture": card.family,
        "general.basename": model.name,
        "general.parameter_count": card.num_parameters,
        f"{card.family}.context_length": card.context,
    }
    if card.embedder:
        info[f"{card.family}.embedding_length"] = card.embedder.dimensions
    sampling = card.defaults.sampling
    parameters = {"num_ctx": card.context} | vars(sampling)
    return {
        "details": _details(model, card),
        "model_info": info,
        "capabilities": _capabilities(card),
        "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items()),
        "template": "{{ .Prompt }}",  # as Ollama shows it for a model whose format is not a Go template
        "modified_at": _STARTED,
    }


@routes.post("/pull", openapi_extra=documented(NameBody))
async def pull(request: Request) -> Response:
    """Some apps pull before they chat. A model that is served is there, and no other can be fetched."""
    find_model(request, (await read_body(request, NameBody)).model, embeds=None)
    return Response(b'{"status":"success"}\n', media_type="application/json")


@routes.api_route("/{route:path}", methods=["POST", "DELETE"], include_in_schema=False)
async def manage(route: str) -> None:
    raise ApiError(404, "this server has no such route of Ollama's: its operator chooses the models")


def _loaded(request: Request) -> Iterator[tuple[ServedModel, ModelCard]]:
    for model in served_models(request).values():
        with suppress(UnavailableError):
            yield model, model.card


def _entry(model: ServedModel, card: ModelCard) -> dict[str, Any]:
    name = model.name if ":" in model.name else model.name + LATEST
    return {
        "name": name,
        "model": name,
        "modified_at": _STARTED,
        "size": card.weight_bytes,
        "digest": hashlib.sha256(card.fingerprint.encode()).hexdigest(),
        "details": _details(model, card),
        "capabilities": _capabilities(card),
    }


def _details(model: ServedModel, card: ModelCard) -> dict[str, Any]:
    millions = card.num_parameters / 1e6
    return {
        "parent_model": model.dispatcher.name if model.adapter else "",
        "format": "gemma-serve",  # whatever its files were, it runs from weights that are packed anew
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.0f}M",
        "quantization_level": card.precision.upper(),
    }


def _capabilities(card: ModelCard) -> list[str]:
    """A grammar lets any model that can chat call tools."""
    if card.embedder:
        return ["embedding"]
    tokenizer = card.tokenizer
    has = {"tools": tokenizer.chat_format, "thinking": tokenizer.thoughts, "vision": card.tower}
    return ["completion", *(name for name, part in has.items() if part)]
