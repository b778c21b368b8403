"""A request's items and tools, as a conversation."""

import json
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import groupby

from gemma_engine.core.card import ModelCard
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.output_format import JsonFormat
from serve_app.api.core.tools.toolset import Tool, ToolCall, Toolset, demand, offer
from serve_app.api.openai.options import thinks_at
from serve_app.api.openai.responses.schemas import (
    AllowedTools,
    CallItem,
    ChosenTool,
    Item,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ResponseBody,
    ResponseTool,
    flat_name,
)
from serve_app.api.openai.schemas import CUSTOM_PARAMETER


def conversation_of(body: ResponseBody, card: ModelCard, today: date) -> Conversation:
    turns = [Turn("system", body.instructions)] if body.instructions else []
    return Conversation(
        [*turns, *_turns(body.input)],
        _toolset(body),
        thinking=thinks_at(body.reasoning.effort, card, "reasoning.effort"),
        param="input",
        today=today,
        truncates=body.truncation == "auto",
    )


def output_format_of(body: ResponseBody) -> JsonFormat | None:
    form = body.text.format
    if form.type == "json_schema":
        return JsonFormat("text.format.schema", form.definition, form.strict, form.description)
    return JsonFormat("text.format", {"type": "object"}) if form.type == "json_object" else None


def _toolset(body: ResponseBody) -> Toolset | None:
    tools = [_tool(name, tool) for name, (_, tool) in body.flat_tools.items()]
    match choice := body.tool_choice:
        case ChosenTool():
            return demand(tools, flat_name(choice.namespace, choice.name))
        case AllowedTools():
            names = {flat_name(each.namespace, each.name) for each in choice.tools}
            return offer(tools, choice.mode, body.parallel_tool_calls, names)
        case _:
            return offer(tools, choice, body.parallel_tool_calls)


def _tool(name: str, tool: ResponseTool) -> Tool:
    if tool.type == "function":
        return Tool.of(name, tool.description, tool.parameters, tool.strict)
    text = {"type": "string"}
    description = tool.description
    form = tool.format
    if form.type == "grammar":
        description += f"\nIts {CUSTOM_PARAMETER} must follow this {form.syntax} grammar:\n{form.definition}"
        text |= {"pattern": f"^(?:{form.definition})$"} if form.syntax == "regex" else {}
    parameters = {"type": "object", "properties": {CUSTOM_PARAMETER: text}, "required": [CUSTOM_PARAMETER]}
    return Tool.of(name, description, parameters, strict=False)


def _turns(items: Sequence[Item]) -> Iterator[Turn]:
    for is_reply, run in groupby(items, _is_the_assistants):
        if is_reply:
            yield _reply(list(run))
            continue
        for item in run:
            if isinstance(item, OutputItem):
                yield Turn(
                    "tool", item.output.text, call_id=item.call_id, attachments=item.output.attachments
                )
            elif isinstance(item, MessageItem):
                yield Turn(
                    "user" if item.role == "user" else "system",
                    item.content.text,
                    attachments=item.content.attachments,
                )


def _is_the_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, OutputItem)


def _reply(items: list[Item]) -> Turn:
    """Its thinking, its text and each of its calls are items of their own."""
    contents = [item.content for item in items if isinstance(item, MessageItem)]
    return Turn(
        "assistant",
        "\n\n".join(content.text for content in contents),
        [_call(item) for item in items if isinstance(item, CallItem)],
        "\n\n".join(item.content or item.summary for item in items if isinstance(item, ReasoningItem)),
        attachments=[each for content in contents for each in content.attachments],
    )


def _call(item: CallItem) -> ToolCall:
    custom = json.dumps({CUSTOM_PARAMETER: item.input}, ensure_ascii=False)
    return ToolCall(
        flat_name(item.namespace, item.name),
        item.arguments if item.type == "function_call" else custom,
        item.call_id,
    )
