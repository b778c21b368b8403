"""Texts become prompts, and their readouts become vectors."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from fastapi import Request, Response
from pydantic import Field

from gemma_engine import types
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.readouts.vectors import encode_text, named_prompt, unit_vector
from serve_app.api.core.models import ServedModel
from serve_app.api.core.options import cache_scope
from serve_app.api.core.readouts import ReadoutResponse
from serve_app.api.core.schema import WorkBody


class VectorsBody(WorkBody):
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None


def encoder_for(card: ModelCard, body: VectorsBody) -> Callable[[str], tuple[int, ...]]:
    assert card.embedder
    if (body.dimensions or 0) > card.embedder.dimensions:
        raise RequestError(f"dimensions can be at most the model's {card.embedder.dimensions}", "dimensions")
    return partial(encode_text, card.tokenizer, card.embedder, named_prompt(card.embedder, body.prompt_name))


def vectors_response(
    request: Request,
    model: ServedModel,
    body: VectorsBody,
    prompts: Sequence[tuple[int, ...]],
    render: Callable[[list[np.ndarray]], dict[str, Any]],
) -> Response:
    scope = cache_scope(request.state.client, body.cache_salt)
    sequences = [
        types.Request(uuid.uuid4().hex, each, 0, cache_scope=scope, adapter=model.card.adapter, embeds=True)
        for each in prompts
    ]
    return ReadoutResponse(
        model, sequences, body.is_flex, lambda events: render([_vector(each, body) for each in events])
    )


def _vector(event: types.TokenEvent, body: VectorsBody) -> np.ndarray:
    vector = np.frombuffer(event.embedding or b"", "<f4")
    is_cut = body.dimensions and body.dimensions < len(vector)
    return unit_vector(vector[: body.dimensions]) if is_cut else vector
