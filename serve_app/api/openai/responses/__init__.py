"""POST /v1/responses. Nothing is stored, so each request holds its whole history."""

from fastapi import APIRouter, Request, Response

from serve_app.api.core.admission import admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.choice import chat_choices
from serve_app.api.core.conversation.preparing import read_conversation
from serve_app.api.core.generating import GeneratingResponse
from serve_app.api.core.models import queue_for
from serve_app.api.core.options import sampling_options
from serve_app.api.openai.responses.reply import ResponseTranslator
from serve_app.api.openai.responses.request import conversation_of, output_format_of
from serve_app.api.openai.responses.schemas import ResponseBody

routes = APIRouter()


@routes.post("/v1/responses", openapi_extra=documented(ResponseBody))
async def respond(request: Request) -> Response:
    body = await read_body(request, ResponseBody)
    model = await queue_for(request, body)
    options = sampling_options(
        body, request, max_tokens=body.max_output_tokens, output_format=output_format_of(body)
    )
    conversation = await read_conversation(request, body, model.card, conversation_of)
    choices = await chat_choices(admission_of(request), model.card, conversation, options)
    return GeneratingResponse(model, choices, ResponseTranslator(model.name, body, choices[0].request), body)
