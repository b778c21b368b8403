"""POST /api/chat and POST /api/generate."""

import re
from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.choice import Choice, chat_choices, text_choices
from serve_app.api.core.conversation.preparing import read_conversation
from serve_app.api.core.generating import GeneratingResponse
from serve_app.api.core.models import look_up, queue_for, wake_model
from serve_app.api.core.options import Options
from serve_app.api.core.requests import check_length
from serve_app.api.ollama.reply import OllamaTranslator, only_loaded
from serve_app.api.ollama.request import conversation_of, options_of
from serve_app.api.ollama.schemas import GenerateBody, OllamaBody, OllamaChatBody

routes = APIRouter()


@routes.post("/chat", openapi_extra=documented(OllamaChatBody))
async def ollama_chat(request: Request) -> Response:
    body = await read_body(request, OllamaChatBody)
    return await _answer(request, body) if body.messages else await _only_load(request, body)


@routes.post("/generate", openapi_extra=documented(GenerateBody))
async def generate(request: Request) -> Response:
    body = await read_body(request, GenerateBody)
    return await _answer(request, body) if body.prompt or body.images else await _only_load(request, body)


async def _answer(request: Request, body: OllamaChatBody | GenerateBody) -> Response:
    model = await queue_for(request, body)
    options = options_of(body, request)
    admission = admission_of(request)
    if isinstance(body, GenerateBody) and body.raw:
        choices = await admission.run(
            partial(_raw_choices, admission, model.card, body, options), is_long=True
        )
    else:
        conversation = await read_conversation(request, body, model.card, conversation_of)
        choices = await chat_choices(admission, model.card, conversation, options)
    return GeneratingResponse(model, choices, OllamaTranslator(model, body, admission.record), body)


def _raw_choices(admission: Admission, card: ModelCard, body: GenerateBody, options: Options) -> list[Choice]:
    if body.system or body.images:
        raise RequestError("raw takes only a prompt: leave out system and images", "raw")
    check_length(card, len(body.prompt), "prompt")
    tokens = card.tokenizer.encode_prompt(body.prompt).tokens
    admission.hold_tokens(min(len(tokens), card.context))  # a longer one is about to be refused
    return text_choices(card, [tokens], None, options)


async def _only_load(request: Request, body: OllamaBody) -> Response:
    """Apps ask for this before they chat, and to unload afterwards. That is not left to any one client."""
    unloads = re.fullmatch(r"0(\.0)?[a-z]*", str(body.keep_alive))
    model = look_up(request, body.model) if unloads else await wake_model(request, body.model)
    reply = only_loaded(model.name, body, "unload" if unloads else "load")
    return Response(to_json(reply), media_type="application/json")
