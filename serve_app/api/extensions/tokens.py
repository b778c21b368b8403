"""The tokenizer's routes, for clients that have none of their own, and a look at a chat's prompt."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json

from gemma_engine.core.checks import check_tokens
from gemma_engine.errors import RequestError
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.conversation.preparing import read_conversation, work_on
from serve_app.api.core.conversation.prompt import chat_prompt
from serve_app.api.core.conversation.truncation import fitted_prompt
from serve_app.api.core.conversation.turns import Conversation
from serve_app.api.core.models import find_model
from serve_app.api.core.options import cache_scope
from serve_app.api.core.requests import INLINE_CHARACTERS
from serve_app.api.core.schema import ModelBody
from serve_app.api.openai.chat import conversation_of
from serve_app.api.openai.options import output_format_of
from serve_app.api.openai.schemas import ChatBody

routes = APIRouter()

MAX_CHARACTERS = 1 << 22  # beyond any context, since clients tokenise in order to truncate


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(ModelBody):
    tokens: list[int] = Field(fail_fast=True)


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> dict[str, Any]:
    card = (await find_model(request, model, task=None)).card
    tokenizer = card.tokenizer
    eos = min(card.stop_tokens, default=None)
    pad = tokenizer.token_id("<pad>")
    ids = {"bos_token": tokenizer.bos_token, "eos_token": eos, "pad_token": eos if pad is None else pad}
    return {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}


@routes.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, TokenizeBody)
    card = (await find_model(request, body.model, task=None)).card
    if len(body.prompt) > MAX_CHARACTERS:
        raise RequestError(f"prompt is longer than the limit of {MAX_CHARACTERS:,} characters", "prompt")
    admission = admission_of(request)

    def answer() -> Response:
        tokens, _ = card.tokenizer.encode_prompt(body.prompt, body.add_special_tokens)
        return _reply(admission, {"tokens": tokens, "count": len(tokens), "max_model_len": card.context})

    return await admission.run(answer, len(body.prompt) > INLINE_CHARACTERS)


@routes.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    body = await read_body(request, DetokenizeBody)
    card = (await find_model(request, body.model, task=None)).card
    admission = admission_of(request)

    def answer() -> Response:
        check_tokens(card, body.tokens, "tokens")
        return _reply(admission, {"prompt": card.tokenizer.decode(body.tokens)})

    return await admission.run(answer, len(body.tokens) > 1024)


@routes.post("/v1/chat/render", openapi_extra=documented(ChatBody))
async def render_chat(request: Request) -> Response:
    """The prompt that this body would give /v1/chat/completions."""
    body = await read_body(request, ChatBody)
    card = (await find_model(request, body.model)).card
    admission = admission_of(request)
    conversation = await read_conversation(request, body, card, conversation_of)
    scope = cache_scope(request.state.client, body.cache_salt)

    def answer(conversation: Conversation) -> Response:
        encode = partial(
            chat_prompt, card, output_format=output_format_of(body), cache_scope=scope, hold=admission.hold
        )
        tokens = fitted_prompt(
            card, conversation, body.max_completion_tokens or body.max_tokens, encode
        ).prompt.tokens
        fields = {"prompt": card.tokenizer.decode(tokens), "tokens": tokens, "count": len(tokens)}
        return _reply(admission, fields)

    return await work_on(admission, card, conversation, scope, answer, is_long=True)


def _reply(admission: Admission, fields: dict[str, Any]) -> Response:
    """Written where the work was done. FastAPI would go through every token on the loop."""
    data = to_json(fields)
    admission.hold(len(data))
    return Response(data, media_type="application/json")
