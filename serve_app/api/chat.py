"""POST /v1/chat/completions."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gemma_engine.text import Message
from serve_app.api.body import read_body
from serve_app.api.choice import Choice
from serve_app.api.models import find_pool
from serve_app.api.prompts import check_length, make_request, tokenise
from serve_app.api.reply import Envelope, Reply
from serve_app.api.schemas import ChatBody

routes = APIRouter()

_ENVELOPE = Envelope("chatcmpl", "chat.completion", "chat.completion.chunk")


@routes.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    pool = find_pool(request, body.model)
    card = pool.card
    messages = [
        Message("system" if message.role == "developer" else message.role, message.content)
        for message in body.messages
    ]
    characters = sum(len(message.content) + 1 for message in messages)
    check_length(card, characters, "messages")
    prompt = await tokenise(lambda: card.tokenizer.encode_chat(messages), characters)
    sequence = make_request(card, body, prompt, body.max_completion_tokens or body.max_tokens, card.context)
    return Reply(pool, [ChatChoice(0, sequence, card.tokenizer, body.stop)], body, _ENVELOPE)


class ChatChoice(Choice):
    _role_sent = False

    def render(self, streamed: bool) -> dict[str, Any]:
        message = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {
            "index": self.index,
            "delta" if streamed else "message": message | {"content": self._take_text()},
            "logprobs": None,
            "finish_reason": self.finish_reason,
        }
