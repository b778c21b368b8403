"""Anthropic's protocol. Each route only translates to and from `core`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from serve_app.api.anthropic.reply import MessageTranslator
from serve_app.api.anthropic.request import conversation_of, output_format_of
from serve_app.api.anthropic.schemas import CountBody, MessagesBody
from serve_app.api.core.admission import admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.choice import chat_choices
from serve_app.api.core.conversation.preparing import read_conversation, work_on
from serve_app.api.core.conversation.prompt import chat_prompt
from serve_app.api.core.generating import GeneratingResponse
from serve_app.api.core.models import find_model, queue_for
from serve_app.api.core.options import cache_scope, sampling_options

PATH = "/v1/messages"

routes = APIRouter()


@routes.post(PATH, openapi_extra=documented(MessagesBody))
async def create_message(request: Request) -> Response:
    body = await read_body(request, MessagesBody)
    model = await queue_for(request, body)
    options = sampling_options(
        body,
        request,
        budget=body.thinking.budget_tokens,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        output_format=output_format_of(body),
    )
    conversation = await read_conversation(request, body, model.card, conversation_of)
    choices = await chat_choices(admission_of(request), model.card, conversation, options)
    translator = MessageTranslator(model.name, is_clamped=choices[0].request.max_tokens < body.max_tokens)
    return GeneratingResponse(model, choices, translator, body)


@routes.post(f"{PATH}/count_tokens", openapi_extra=documented(CountBody))
async def count_tokens(request: Request) -> dict[str, int]:
    body = await read_body(request, CountBody)
    card = (await find_model(request, body.model)).card
    admission = admission_of(request)
    conversation = await read_conversation(request, body, card, conversation_of)
    scope = cache_scope(request.state.client, body.cache_salt)
    render = partial(
        chat_prompt, card, output_format=output_format_of(body), cache_scope=scope, hold=admission.hold
    )
    prompt = await work_on(admission, card, conversation, scope, render, is_long=True)
    return {"input_tokens": len(prompt.tokens)}
