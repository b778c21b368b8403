"""POST /v1/embeddings."""

import base64
from functools import partial
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.embeddings import VectorsBody, encoder_for, vectors_response
from serve_app.api.core.models import queue_for
from serve_app.api.core.requests import check_fits, fitting_prompt, truncated_length
from serve_app.api.openai.schemas import Prompts

routes = APIRouter()


class EmbeddingBody(VectorsBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    own_token_ids: bool = False  # any ids in `input` are from this model's tokenizer
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@routes.post("/v1/embeddings", openapi_extra=documented(EmbeddingBody))
async def embed(request: Request) -> Response:
    body = await read_body(request, EmbeddingBody)
    model = await queue_for(request, body, "embeddings")
    admission = admission_of(request)
    prompts = await admission.run(partial(_prompts, admission, model.card, body), is_long=True)

    def render(vectors: list[np.ndarray]) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": _written(vector, body)}
            for index, vector in enumerate(vectors)
        ]
        return {
            "object": "list",
            "data": data,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts))),
        }

    return vectors_response(request, model, body, prompts, render)


def _prompts(admission: Admission, card: ModelCard, body: EmbeddingBody) -> list[tuple[int, ...]]:
    encode = encoder_for(card, body)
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


def _written(vector: np.ndarray, body: EmbeddingBody) -> str | list[float]:
    return (
        base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
    )
