"""A request's messages and tools, as a conversation."""

import json
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import groupby

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.anthropic.schemas import (
    CompactionBlock,
    CountBody,
    DirectiveBlock,
    InputBlock,
    InputMessage,
    PartBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from serve_app.api.core.conversation.content import Content
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.output_format import JsonFormat
from serve_app.api.core.tools.toolset import Tool, ToolCall, Toolset, demand, offer

SUMMARY = "A summary of the conversation so far:\n"


def conversation_of(body: CountBody, card: ModelCard, today: date) -> Conversation:
    turns: list[Turn] = []
    for number, message in enumerate(body.messages):
        _check(message, f"messages.{number}")
        if summaries := [
            each for each in message.content if isinstance(each, CompactionBlock) and each.content
        ]:
            turns = [Turn("user", SUMMARY + summaries[-1].content)]
        turns += _turns(message)
    turns = [Turn("system", body.system), *turns] if body.system or not turns else turns
    return Conversation(
        turns,
        _toolset(body),
        continues=turns[-1].role == "assistant" and not turns[-1].calls,
        thinking=body.thinking.type != "disabled" if card.tokenizer.thoughts else None,
        today=today,
        truncates=body.truncation == "auto",
    )


def output_format_of(body: CountBody) -> JsonFormat | None:
    form = body.output_config.format or body.output_format
    return JsonFormat("output_config.format.schema", form.definition, description="") if form else None


def _toolset(body: CountBody) -> Toolset | None:
    tools = [Tool.of(each.name, each.description, each.input_schema, each.strict) for each in body.tools]
    choice = body.tool_choice
    if choice.type != "tool":
        mode = "required" if choice.type == "any" else choice.type
        return offer(tools, mode, parallel=not choice.disable_parallel_tool_use)
    if not choice.name:
        raise RequestError("tool_choice needs the name of the tool", "tool_choice.name")
    return demand(tools, choice.name)


def _check(message: InputMessage, path: str) -> None:
    """Claude Code drops a block and tries again if the error starts with its path, in Anthropic's form."""
    for number, block in enumerate(message.content if message.role != "assistant" else ()):
        if isinstance(block, PartBlock) and block.content.fault:
            param = f"{path}.content.{number}.{block.type}"
            raise RequestError(f"{param}: {block.content.fault}", param)
        if isinstance(block, ToolUseBlock):
            raise RequestError(f"{path}.content.{number}: a tool_use must be the assistant's", "messages")


def _turns(message: InputMessage) -> Iterator[Turn]:
    """A user's results come before its words. Those of a hosted tool stand within the assistant's message."""
    blocks = [block for block in message.content if not isinstance(block, DirectiveBlock | CompactionBlock)]
    if message.role != "assistant":
        blocks.sort(key=lambda block: not isinstance(block, ToolResultBlock))
    if not message.content:
        yield Turn(message.role, "")
    for are_results, run in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
        if are_results:
            yield from (_result(block) for block in run if isinstance(block, ToolResultBlock))
        else:
            yield _turn(message, list(run))


def _result(block: ToolResultBlock) -> Turn:
    text = f"Error: {block.content.text}" if block.is_error else block.content.text
    return Turn("tool", text, call_id=block.tool_use_id, pictures=block.content.pictures)


def _turn(message: InputMessage, blocks: Sequence[InputBlock]) -> Turn:
    content = Content.joined(block.content for block in blocks if isinstance(block, PartBlock))
    if message.role != "assistant":
        return Turn(message.role, content.text, pictures=content.pictures)
    calls = [
        ToolCall(block.name, json.dumps(block.input, ensure_ascii=False), block.id)
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    thinking = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    return Turn("assistant", content.text, calls, thinking, pictures=content.pictures)
