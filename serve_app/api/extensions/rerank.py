"""POST /v1/rerank, in Cohere's and Jina's shape.

A document's score is a cross-encoder's own, or else a chat model's "yes" against its "no".
"""

import struct
import uuid
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from gemma_engine import types
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.readouts.vectors import Encode, pair_encoder
from gemma_engine.sampling.scores import exp
from gemma_engine.text import Message, Tokenizer, without_thinking
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.dates import today_for
from serve_app.api.core.models import queue_for
from serve_app.api.core.options import cache_scope
from serve_app.api.core.readouts import ReadoutResponse
from serve_app.api.core.requests import check_length, fitting_prompt
from serve_app.api.core.schema import MAX_PROMPTS, WorkBody

routes = APIRouter()

MAX_QUERY_CHARACTERS = 4_000_000  # times the documents, since each is read with it

# What Qwen3-Reranker was trained on.
SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

Document = Annotated[
    str, BeforeValidator(lambda given: given.get("text") if isinstance(given, dict) else given)
]


class RerankBody(WorkBody):
    query: str = Field(min_length=1)
    documents: list[Document] = Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    instruction: str = INSTRUCTION
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    max_tokens_per_doc: int | None = Field(None, ge=1)


@routes.post("/rerank", openapi_extra=documented(RerankBody))
@routes.post("/v1/rerank", openapi_extra=documented(RerankBody))
@routes.post("/v2/rerank", openapi_extra=documented(RerankBody))
async def rerank(request: Request) -> Response:
    body = await read_body(request, RerankBody)
    model = await queue_for(request, body, "ranking")
    card = model.card
    question = None if card.embedder else types.Question(2, tokens=_answers(card.tokenizer))
    scope = cache_scope(request.state.client, body.cache_salt)
    admission = admission_of(request)
    today = today_for(request, body.today)
    prompts = await admission.run(partial(_prompts, admission, card, body, today), is_long=True)
    asked = types.Request(
        "", (), 0, question=question, embeds=not question, cache_scope=scope, adapter=card.adapter
    )
    sequences = [replace(asked, id=uuid.uuid4().hex, prompt=each) for each in prompts]

    def render(events: list[types.TokenEvent]) -> dict[str, Any]:
        scores = list(map(_score, events))
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
        ]
        return {
            "results": results,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts))),
        }

    return ReadoutResponse(model, sequences, body.is_flex, render)


def _score(event: types.TokenEvent) -> float:
    if event.decision:
        return event.decision.probabilities[0]
    (logit,) = struct.unpack("<f", event.embedding or b"")
    return 1 / (1 + exp(-logit))


def _answers(tokenizer: Tokenizer) -> tuple[int, int]:
    yes = tokenizer.token_id("yes")
    no = tokenizer.token_id("no")
    if yes is None or no is None:
        raise RequestError(
            'this model cannot rerank: it has no tokens for "yes" and "no"', "model", "wrong_task"
        )
    return yes, no


def _prompts(admission: Admission, card: ModelCard, body: RerankBody, today: date) -> list[tuple[int, ...]]:
    shared = len(body.query) + len(body.instruction)
    check_length(card, shared, "query")
    if shared * len(body.documents) > MAX_QUERY_CHARACTERS:
        raise RequestError(
            f"the query times the documents is over the limit of {MAX_QUERY_CHARACTERS:,} characters", "query"
        )
    if not card.embedder:
        encode = _chat_encoder(card.tokenizer, body, today)
    elif "instruction" in body.model_fields_set:
        raise RequestError("this reranker reads no instruction: leave it out", "instruction")
    else:
        encode = pair_encoder(card.tokenizer, card.embedder, body.query, body.max_tokens_per_doc)
    most = body.truncate_prompt_tokens or (-1 if body.max_tokens_per_doc else None)
    prompts = []
    for index, document in enumerate(body.documents):
        prompts.append(fitting_prompt(card, encode, document, most, f"documents[{index}]"))
        admission.hold_tokens(len(prompts[-1]))
    return prompts


def _chat_encoder(tokenizer: Tokenizer, body: RerankBody, today: date) -> Encode:
    # A template that is made for reranking has roles of its own, and would skip a user's message.
    has_own_roles = not tokenizer.shows("user") and tokenizer.shows("document")

    def encode(document: str) -> tuple[int, ...]:
        if most := body.max_tokens_per_doc:
            document = tokenizer.decode(tokenizer.encode(document[: most * tokenizer.max_token_bytes])[:most])
        if has_own_roles:
            messages = [
                Message("system", body.instruction),
                Message("query", body.query),
                Message("document", document),
            ]
        else:
            text = f"<Instruct>: {body.instruction}\n<Query>: {body.query}\n<Document>: {document}"
            messages = [Message("system", SYSTEM), Message("user", text)]
        return tokenizer.encode_chat(messages, without_thinking(today))

    return encode
