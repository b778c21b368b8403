"""POST /v1/chat/completions."""

from collections.abc import Sequence
from datetime import date
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.text.chat import THINKING_SWITCH
from serve_app.api.core.admission import admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.choice import chat_choices
from serve_app.api.core.conversation.preparing import read_conversation
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.events import CallArguments, CallStart, End, Event, ScoredToken, Text, Thinking
from serve_app.api.core.generating import GeneratingResponse
from serve_app.api.core.logprobs import chat_logprob
from serve_app.api.core.models import ServedModel, queue_for
from serve_app.api.core.tools.toolset import Tool, ToolCall, Toolset, demand, offer
from serve_app.api.openai.options import options_of, thinks_at
from serve_app.api.openai.reply import ChoicesTranslator
from serve_app.api.openai.schemas import AllowedTools, ChatBody, ChatMessage, NamedTool

routes = APIRouter()


@routes.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    model = await queue_for(request, body)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    options = options_of(
        body,
        request,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    conversation = await read_conversation(request, body, model.card, conversation_of)
    choices = await chat_choices(admission_of(request), model.card, conversation, options)
    return GeneratingResponse(model, choices, ChatTranslator(model, body), body, body.n)


def conversation_of(body: ChatBody, card: ModelCard, today: date) -> Conversation:
    if not (body.add_generation_prompt or body.continue_final_message):
        param = "add_generation_prompt"
        raise RequestError(f"{param} can be false only with continue_final_message", param)
    return Conversation(
        list(map(_turn, body.messages)),
        _toolset(body),
        continues=body.continue_final_message,
        negative_turns=list(map(_turn, body.negative_messages or ())),
        thinking=_thinking(body, card),
        variables=body.chat_template_kwargs,
        today=today,
        truncates=body.truncation == "auto",
    )


def _toolset(body: ChatBody) -> Toolset | None:
    tools = [Tool(**dict(each.function), declaration=each.as_sent) for each in body.tools]
    match choice := body.tool_choice:
        case NamedTool():
            return demand(tools, choice.function.name)
        case AllowedTools(allowed_tools=allowed):
            names = {each.function.name for each in allowed.tools}
            return offer(tools, allowed.mode, body.parallel_tool_calls, names)
        case _:
            return offer(tools, choice, body.parallel_tool_calls)


def _thinking(body: ChatBody, card: ModelCard) -> bool | None:
    if THINKING_SWITCH in body.chat_template_kwargs:
        if not isinstance(switch := body.chat_template_kwargs[THINKING_SWITCH], bool):
            param = f"chat_template_kwargs.{THINKING_SWITCH}"
            raise RequestError(f"{param} must be true or false", param)
        return switch
    return thinks_at(body.reasoning_effort, card, "reasoning_effort")


def _turn(message: ChatMessage) -> Turn:
    text = message.content.text
    attachments = message.content.attachments
    if message.role == "tool" or message.role == "function":
        return Turn("tool", text, call_id=message.tool_call_id, attachments=attachments)
    if message.role != "assistant":
        return Turn("user" if message.role == "user" else "system", text, attachments=attachments)
    calls = [ToolCall(call.function.name, call.function.arguments, call.id) for call in message.tool_calls]
    if older := message.function_call:
        calls.append(ToolCall(older.name, older.arguments))
    return Turn(
        "assistant",
        text or message.refusal,
        calls,
        message.reasoning_content or message.reasoning,
        attachments=attachments,
    )


class ChatTranslator(ChoicesTranslator):
    id_prefix = "chatcmpl"
    object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    no_content: ClassVar = {"delta": {}}

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        super().__init__(model, body)
        self._wants_logprobs = body.logprobs
        self._started: set[int] = set()  # the choices that have been sent their role
        self._calling: set[int] = set()

    def _is_news(self, index: int, events: Sequence[Event]) -> bool:
        return not all(isinstance(event, ScoredToken) for event in events)  # a logprob waits for its text

    def _content(self, index: int, events: Sequence[Event]) -> dict[str, Any]:
        message: dict[str, Any] = {} if index in self._started else {"role": "assistant"}
        message |= {} if self._body.stream else {"refusal": None, "annotations": []}
        self._started.add(index)
        if calls := self._calls(events):
            self._calling.add(index)
        text = "".join(event.text for event in events if isinstance(event, Text))
        message["content"] = text or (None if index in self._calling else "")
        if thinking := "".join(event.text for event in events if isinstance(event, Thinking)):
            message["reasoning_content"] = thinking
        scored = (event for event in events if isinstance(event, ScoredToken) and not event.is_stop)
        logprobs = [chat_logprob(self._tokenizer, each.token, each.logprob) for each in scored]
        return {
            "delta" if self._body.stream else "message": message | ({"tool_calls": calls} if calls else {}),
            "logprobs": {"content": logprobs, "refusal": None} if self._wants_logprobs else None,
        }

    def _calls(self, events: Sequence[Event]) -> list[dict[str, Any]]:
        calls: dict[int, dict[str, Any]] = {}
        for event in events:
            if isinstance(event, CallStart):
                function = {"arguments": "", "name": event.name}
                calls[event.number] = {"function": function, "id": event.id, "type": "function"}
            elif isinstance(event, CallArguments):
                calls.setdefault(event.number, {"function": {"arguments": ""}})["function"]["arguments"] += (
                    event.text
                )
            elif isinstance(event, End) and event.cut_call is not None and not self._body.stream:
                del calls[event.cut_call]
        return [{"index": number, **call} if self._body.stream else call for number, call in calls.items()]
