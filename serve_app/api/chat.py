"""POST /v1/chat/completions."""

import hashlib
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from gemma_engine import types
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.text import Tokenizer
from gemma_engine.types import TokenEvent
from serve_app.api import tools
from serve_app.api.body import documented, off_loop, read_body
from serve_app.api.choice import Choice
from serve_app.api.conversation import chat_prompt, negative_chat_prompt
from serve_app.api.grammars import is_structured, reply_grammar
from serve_app.api.logprobs import chat_logprob
from serve_app.api.models import find_dispatcher
from serve_app.api.prompts import INLINE_CHARACTERS, make_requests
from serve_app.api.response import ChoicesResponse, Envelope
from serve_app.api.schemas import ChatBody

routes = APIRouter()

_ENVELOPE = Envelope("chatcmpl", "chat.completion", "chat.completion.chunk")


@routes.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    dispatcher = find_dispatcher(request, body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    is_plain = not (
        is_structured(body)
        or body.tools
        or body.negative_messages
        or any(message.tool_calls for message in body.messages)
    )
    is_short = is_plain and sum(len(message.content) + 16 for message in body.messages) <= INLINE_CHARACTERS
    choices = await off_loop(partial(_choices, dispatcher.card, body, request.state.client), not is_short)
    return ChoicesResponse(dispatcher, choices, body, _ENVELOPE)


def _choices(card: ModelCard, body: ChatBody, client: bytes) -> list[Choice]:
    functions = tools.offered(body)
    sequences = make_requests(
        card,
        body,
        client,
        [chat_prompt(card, body)],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        default_max_tokens=card.context,
        negative_prompt=negative_chat_prompt(card, body),
        grammar=tools.call_grammar(body, functions) if functions else reply_grammar(body),
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    kind = ToolChoice if functions else ChatChoice
    return [kind(index, sequence, card.tokenizer, body) for index, sequence in enumerate(sequences)]


class ChatChoice(Choice):
    def __init__(self, index: int, request: types.Request, tokenizer: Tokenizer, body: ChatBody) -> None:
        super().__init__(index, request, tokenizer, body)
        self._role = {"role": "assistant"}  # sent once
        self._logprobs: list[dict[str, Any]] = []

    def read(self, event: TokenEvent) -> None:
        before = self.completion_tokens
        super().read(event)
        # The token that ends the turn is not part of the content.
        shown = event.tokens[:-1] if event.finish_reason == "stop" else event.tokens
        for token, logprob in zip(shown[: self.completion_tokens - before], event.logprobs, strict=False):
            self._logprobs.append(chat_logprob(self._tokenizer, token, logprob))

    def _take_content(self, streamed: bool) -> dict[str, Any]:
        role, logprobs, self._role, self._logprobs = self._role, self._logprobs, {}, []
        return {
            "delta" if streamed else "message": role | self._take_message(streamed),
            "logprobs": None if self.request.logprobs is None else {"content": logprobs},
            "finish_reason": self._ending(),
        }

    def _take_message(self, streamed: bool) -> dict[str, Any]:
        return {"content": self._take_text()}

    def _ending(self) -> str | None:
        return self.finish_reason


class ToolChoice(ChatChoice):
    def __init__(self, index: int, request: types.Request, tokenizer: Tokenizer, body: ChatBody) -> None:
        super().__init__(index, request, tokenizer, body)
        self._reader = tools.CallReader(calls_only_at_start=is_structured(body))

    def _take_message(self, streamed: bool) -> dict[str, Any]:
        content = ""
        calls: dict[int, dict[str, Any]] = {}
        for name, text in self._reader.read(self._take_text(), is_last=self.finish_reason is not None):
            if name is None:
                content += text
                continue
            number = self._reader.calls - 1
            call = calls.setdefault(number, {"index": number} if streamed else {})
            call.setdefault("function", {"arguments": ""})["arguments"] += text
            if name:
                call |= {"id": self._call_id(number), "type": "function"}
                call["function"]["name"] = name
        message: dict[str, Any] = {"content": content or (None if self._reader.calls else "")}
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _ending(self) -> str | None:
        if self.finish_reason != "stop":
            return self.finish_reason
        if self._reader.is_inside_call:  # a stop string cut it short
            return "length"
        return "tool_calls" if self._reader.calls else "stop"

    def _call_id(self, number: int) -> str:
        """Like the rest of the reply, a function of the request."""
        identity = repr((self.request.seed, self.request.prompt, number))
        return "call_" + hashlib.sha256(identity.encode()).hexdigest()[:24]
