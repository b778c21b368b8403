"""POST /v1/embeddings."""

import base64
import uuid
from functools import partial
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from gemma_engine import types
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.readouts.vectors import encode_text, named_prompt, unit_vector
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.models import queue_for
from serve_app.api.core.readouts import ReadoutResponse
from serve_app.api.core.requests import cache_scope, check_fits, fitting_prompt, truncated_length
from serve_app.api.core.schema import WorkBody
from serve_app.api.openai.schemas import Prompts

routes = APIRouter()


class EmbeddingBody(WorkBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    own_token_ids: bool = False  # any ids in `input` are from this model's tokenizer
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@routes.post("/v1/embeddings", openapi_extra=documented(EmbeddingBody))
async def embed(request: Request) -> Response:
    body = await read_body(request, EmbeddingBody)
    model = queue_for(request, body, embeds=True)
    admission = admission_of(request)
    prompts = await admission.run(partial(_prompts, admission, model.card, body), is_long=True)
    scope = cache_scope(request.state.client, body.cache_salt)
    sequences = [
        types.Request(uuid.uuid4().hex, each, 0, cache_scope=scope, adapter=model.adapter, embeds=True)
        for each in prompts
    ]

    def render(events: list[types.TokenEvent]) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": _written(event, body)}
            for index, event in enumerate(events)
        ]
        return {
            "object": "list",
            "data": data,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts))),
        }

    return ReadoutResponse(model, sequences, body.is_flex, render)


def _prompts(admission: Admission, card: ModelCard, body: EmbeddingBody) -> list[tuple[int, ...]]:
    assert card.embedder
    if (body.dimensions or 0) > card.embedder.dimensions:
        raise RequestError(f"dimensions can be at most the model's {card.embedder.dimensions}", "dimensions")
    encode = partial(
        encode_text, card.tokenizer, card.embedder, named_prompt(card.embedder, body.prompt_name)
    )
    prompts = []
    for index, given in enumerate(body.input):
        param = f"input[{index}]"
        if not given:
            raise RequestError(f"{param} is empty", param)
        if isinstance(given, list):
            prompts.append(_given_tokens(card, body, given, param))
        else:
            prompts.append(fitting_prompt(card, encode, given, body.truncate_prompt_tokens, param))
        admission.hold_tokens(len(prompts[-1]))
    return prompts


def _given_tokens(card: ModelCard, body: EmbeddingBody, tokens: list[int], param: str) -> tuple[int, ...]:
    """OpenAI's ids fit most vocabularies, and would be embedded as nonsense."""
    if not body.own_token_ids:
        message = (
            f"{param} is token ids, which may be OpenAI's and not this model's: send the text. "
            "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
            'If the ids are from this model, add "own_token_ids": true'
        )
        raise RequestError(message, param, "token_ids_not_confirmed")
    if body.prompt_name is not None:
        raise RequestError("token ids are run exactly as sent: leave out prompt_name", "prompt_name")
    if body.truncate_prompt_tokens is not None:
        tokens = tokens[: truncated_length(card, body.truncate_prompt_tokens)]
    check_fits(card, tuple(tokens), param)
    return tuple(tokens)


def _written(event: types.TokenEvent, body: EmbeddingBody) -> str | list[float]:
    vector = np.frombuffer(event.embedding or b"", "<f4")
    if body.dimensions and body.dimensions < len(vector):
        vector = unit_vector(vector[: body.dimensions])
    return (
        base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
    )
