"""A request's messages and tools, as a conversation."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import groupby

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.anthropic.schemas import (
    CompactionBlock,
    CountBody,
    DirectiveBlock,
    InputBlock,
    PartBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from serve_app.api.core.conversation.attachments import Pdf
from serve_app.api.core.conversation.content import Content
from serve_app.api.core.conversation.turns import Conversation, Role, Turn
from serve_app.api.core.output_format import JsonFormat
from serve_app.api.core.tools.toolset import Tool, ToolCall, Toolset, demand, offer

SUMMARY = "A summary of the conversation so far:\n"


def conversation_of(body: CountBody, card: ModelCard, today: date) -> Conversation:
    turns: list[Turn] = []
    for number, message in enumerate(body.messages):
        blocks = [
            _checked(block, message.role, f"messages.{number}.content.{index}")
            for index, block in enumerate(message.content)
        ]
        if summaries := [each for each in blocks if isinstance(each, CompactionBlock) and each.content]:
            turns = [Turn("user", SUMMARY + summaries[-1].content)]
        turns += _turns(message.role, blocks)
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


def _checked(block: InputBlock, role: Role, path: str) -> InputBlock:
    """Claude Code drops a block and tries again if the error starts with its path, in Anthropic's form."""
    if role != "assistant" and isinstance(block, ToolUseBlock):
        raise RequestError(f"{path}: a tool_use must be the assistant's", "messages")
    if role == "assistant" or not isinstance(block, PartBlock):
        return block
    place = f"{path}.{block.type}"
    content = block.content
    if content.fault:
        raise RequestError(f"{place}: {content.fault}", place)
    placed = (replace(each, place=place) if isinstance(each, Pdf) else each for each in content.attachments)
    return PartBlock(block.type, replace(content, attachments=tuple(placed)))


def _turns(role: Role, given: Sequence[InputBlock]) -> Iterator[Turn]:
    """A user's results come before its words. Those of a hosted tool stand within the assistant's message."""
    blocks = [block for block in given if not isinstance(block, DirectiveBlock | CompactionBlock)]
    if role != "assistant":
        blocks.sort(key=lambda block: not isinstance(block, ToolResultBlock))
    if not given:
        yield Turn(role, "")
    for are_results, run in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
        if are_results:
            yield from (_result(block) for block in run if isinstance(block, ToolResultBlock))
        else:
            yield _turn(role, list(run))


def _result(block: ToolResultBlock) -> Turn:
    text = f"Error: {block.content.text}" if block.is_error else block.content.text
    return Turn("tool", text, call_id=block.tool_use_id, attachments=block.content.attachments)


def _turn(role: Role, blocks: Sequence[InputBlock]) -> Turn:
    content = Content.joined(block.content for block in blocks if isinstance(block, PartBlock))
    if role != "assistant":
        return Turn(role, content.text, attachments=content.attachments)
    calls = [
        ToolCall(block.name, json.dumps(block.input, ensure_ascii=False), block.id)
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    thinking = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    return Turn("assistant", content.text, calls, thinking, attachments=content.attachments)
