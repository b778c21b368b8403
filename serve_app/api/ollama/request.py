"""A request's messages and options, in no protocol's words."""

import json
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import date

from fastapi import Request

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.core.conversation.content import Content
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.options import Options, reply_options
from serve_app.api.core.output_format import JsonFormat
from serve_app.api.core.tools.toolset import Tool, ToolCall, offer
from serve_app.api.ollama.schemas import GenerateBody, Images, OllamaBody, OllamaChatBody, OllamaMessage

PENALTY_WINDOW = 64  # Ollama's, for a penalty that comes without `repeat_last_n`


def options_of(body: OllamaBody, request: Request) -> Options:
    given = body.options
    penalties = given.repeat_penalty, given.presence_penalty, given.frequency_penalty
    window = PENALTY_WINDOW if given.repeat_last_n is None and any(penalties) else given.repeat_last_n
    schema = body.format if isinstance(body.format, dict) else {"type": "object"}
    return reply_options(
        body,
        request,
        max_tokens=None if given.num_predict is None else _limit(given.num_predict),
        # Some apps send their stop strings with every request, and one could only spoil such a reply.
        stop=() if body.format else given.stop,
        seed=None if given.seed == -1 else given.seed,
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        min_p=given.min_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repeat_penalty or None,
        penalty_window=sys.maxsize if window == -1 else window,
        output_format=JsonFormat("format", schema, strict=False) if body.format else None,
        logprobs=body.top_logprobs if body.logprobs else None,
    )


def conversation_of(body: OllamaChatBody | GenerateBody, card: ModelCard, today: date) -> Conversation:
    toolset = None
    if isinstance(body, GenerateBody):
        content = _content(body.prompt, body.images, "images")
        turns = [Turn("system", body.system)] if body.system else []
        turns.append(Turn("user", content.text, attachments=content.attachments))
    else:
        turns = list(_turns(body.messages))
        functions = (tool.function for tool in body.tools)
        toolset = offer(
            [Tool.of(f.name, f.description, f.parameters, strict=False) for f in functions], "auto"
        )
    return Conversation(
        turns,
        toolset,
        continues=turns[-1].role == "assistant" and not (turns[-1].calls or body.format),
        thinking=bool(body.think) if body.think is not None and card.tokenizer.thoughts else None,
        param="prompt" if isinstance(body, GenerateBody) else "messages",
        today=today,
        truncates=body.truncate,
    )


def _limit(num_predict: int) -> int:
    return num_predict if num_predict > 0 else sys.maxsize


def _turns(messages: Sequence[OllamaMessage]) -> Iterator[Turn]:
    """Few clients keep a call's id. A result without one answers the first open call of its name."""
    open_calls = _OpenCalls([])
    for number, message in enumerate(messages):
        is_users = message.role in ("system", "user")
        content = _content(
            message.content, message.images, f"messages[{number}].images" if is_users else None
        )
        if message.role == "tool":
            call_id = open_calls.answer(message.tool_call_id, message.tool_name)
            yield Turn("tool", content.text, call_id=call_id, attachments=content.attachments)
        elif message.role == "assistant":
            calls = [
                ToolCall(
                    call.function.name, _as_json(call.function.arguments), call.id or f"{number}.{index}"
                )
                for index, call in enumerate(message.tool_calls)
            ]
            open_calls = _OpenCalls(calls) if calls else open_calls
            yield Turn("assistant", content.text, calls, message.thinking, attachments=content.attachments)
        else:
            yield Turn(message.role, content.text, attachments=content.attachments)


class _OpenCalls:
    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self._open = {call.id for call in calls}
        self._in_order = deque(call.id for call in calls)
        self._by_name: dict[str, deque[str]] = {}
        for call in calls:
            self._by_name.setdefault(call.name, deque()).append(call.id)

    def answer(self, call_id: str, name: str) -> str:
        """The id of the call that a result is for."""
        for waiting in (self._by_name.get(name), self._in_order):
            while waiting and call_id not in self._open:
                call_id = waiting.popleft()
        self._open.discard(call_id)
        return call_id


def _content(text: str, images: Images, param: str | None) -> Content:
    """With a `param`, an image that cannot be read is refused."""
    content = Content.of([*images, text] if text else images)
    if content.fault and param:
        raise RequestError(f"{param}: {content.fault}", param)
    return content


def _as_json(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
