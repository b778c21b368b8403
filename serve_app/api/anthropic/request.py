"""A request's messages and tools, as a conversation."""

import json
from collections.abc import Iterator
from datetime import date

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.anthropic.schemas import (
    CountBody,
    ImageBlock,
    InputMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from serve_app.api.core.content import Content
from serve_app.api.core.conversation import Conversation
from serve_app.api.core.output_format import JsonFormat
from serve_app.api.core.tools import Tool, ToolCall, Toolset, offer
from serve_app.api.core.turns import Turn


def conversation_of(body: CountBody, card: ModelCard, today: date) -> Conversation:
    turns = [Turn("system", body.system)] if body.system else []
    turns += [turn for message in body.messages for turn in _turns(message)]
    thinking = body.thinking.type != "disabled" if card.tokenizer.thoughts else None
    return Conversation(
        turns, _toolset(body), continues=turns[-1].role == "assistant", thinking=thinking, today=today
    )


def output_format_of(body: CountBody) -> JsonFormat | None:
    form = body.output_config.format or body.output_format
    return JsonFormat("output_config.format.schema", form.definition, description="") if form else None


def _toolset(body: CountBody) -> Toolset | None:
    tools = [Tool.of(each.name, each.description, each.input_schema, each.strict) for each in body.tools]
    choice = body.tool_choice
    parallel = not body.tool_choice.disable_parallel_tool_use
    if choice.type == "auto" or choice.type == "none":
        return offer(tools, choice.type, None, parallel)
    if choice.type == "tool" and not choice.name:
        raise RequestError("tool_choice needs the name of the tool", "tool_choice.name")
    return offer(tools, "required", choice.name if choice.type == "tool" else None, parallel)


def _turns(message: InputMessage) -> Iterator[Turn]:
    blocks = message.content
    parts = [
        each.text if isinstance(each, TextBlock) else each.source
        for each in blocks
        if isinstance(each, TextBlock | ImageBlock)
    ]
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    calls = [
        ToolCall(block.name, json.dumps(block.input, ensure_ascii=False), block.id)
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    if (calls and message.role != "assistant") or (results and message.role != "user"):
        raise RequestError("a tool_use must be the assistant's, and a tool_result the user's", "messages")
    for result in results:
        yield Turn(
            "tool",
            f"Error: {result.content.text}" if result.is_error else result.content.text,
            call_id=result.tool_use_id,
            pictures=result.content.pictures,
        )
    if parts or not results:
        thinking = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        content = Content.of(parts)
        thinking = thinking if message.role == "assistant" else ""
        yield Turn(message.role, content.text, calls, thinking, pictures=content.pictures)
