"""POST /api/embed, and the older POST /api/embeddings."""

import time
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.embeddings import VectorsBody, encoder_for, vectors_response
from serve_app.api.core.models import queue_for
from serve_app.api.core.requests import fitting_prompt
from serve_app.api.core.schema import MAX_PROMPTS
from serve_app.api.ollama.reply import nanoseconds

routes = APIRouter()


def _as_texts(given: Any) -> Any:
    return list(filter(None, [given])) if isinstance(given, str) else given


class EmbedBody(VectorsBody):
    input: Annotated[
        list[str], Field(max_length=MAX_PROMPTS, fail_fast=True), BeforeValidator(_as_texts, str | list[str])
    ] = Field([])
    truncate: bool = True


class OlderEmbedBody(VectorsBody):
    prompt: str = ""


@routes.post("/embed", openapi_extra=documented(EmbedBody))
async def ollama_embed(request: Request) -> Response:
    body = await read_body(request, EmbedBody)
    model = await queue_for(request, body, "embeddings")
    if not body.input:
        return JSONResponse({"model": model.name, "embeddings": []})
    admission = admission_of(request)
    encode = partial(_prompts, admission, model.card, body, body.input, body.truncate)
    prompts, truncated = await admission.run(encode, is_long=True)

    def render(vectors: list[np.ndarray]) -> dict[str, Any]:
        return {
            "embeddings": [vector.tolist() for vector in vectors],
            "total_duration": nanoseconds(time.monotonic() - admission.record.arrived_at),
            "load_duration": 0,
            "prompt_eval_count": sum(map(len, prompts)),
            **truncated,
        }

    return vectors_response(request, model, body, prompts, render)


@routes.post("/embeddings", openapi_extra=documented(OlderEmbedBody))
async def older_embed(request: Request) -> Response:
    body = await read_body(request, OlderEmbedBody)
    model = await queue_for(request, body, "embeddings")
    if not body.prompt:
        return JSONResponse({"embedding": []})
    admission = admission_of(request)
    encode = partial(_prompts, admission, model.card, body, [body.prompt], truncates=True)
    prompts, truncated = await admission.run(encode, is_long=True)
    return vectors_response(
        request, model, body, prompts, lambda vectors: {"embedding": vectors[0].tolist(), **truncated}
    )


def _prompts(
    admission: Admission, card: ModelCard, body: VectorsBody, texts: list[str], truncates: bool
) -> tuple[list[tuple[int, ...]], dict[str, list[int]]]:
    """With a field for the reply that says which were cut, if any was."""
    encode = encoder_for(card, body)
    prompts = []
    truncated = []
    for index, text in enumerate(texts):
        try:
            prompts.append(fitting_prompt(card, encode, text, None, f"input[{index}]"))
        except ContextError:
            if not truncates:
                raise
            prompts.append(fitting_prompt(card, encode, text, card.context, f"input[{index}]"))
            truncated.append(index)
        admission.hold_tokens(len(prompts[-1]))
    return prompts, {"truncated": truncated} if truncated else {}
