"""A conversation in no protocol's words, and the prompt that the model reads for it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.text import Message
from serve_app.api.core import tools
from serve_app.api.core.output_format import JsonFormat, OutputFormat
from serve_app.api.core.requests import check_length
from serve_app.api.core.tools import ToolCall, Toolset


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]  # a tool's turn is the result of a call
    text: str
    calls: Sequence[ToolCall] = ()  # the assistant's


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    toolset: Toolset | None = None
    continues: bool = False  # the reply goes on from the last turn, which is the assistant's
    negative_turns: Sequence[Turn] | None = None  # for guidance; by default, all but the system's


def chat_prompt(
    card: ModelCard, conversation: Conversation, output_format: OutputFormat | None
) -> tuple[int, ...]:
    messages = []
    for are_results, run in groupby(conversation.turns, lambda turn: turn.role == "tool"):
        if are_results:
            messages.append(Message("user", "\n".join(tools.write_result(result.text) for result in run)))
        else:
            messages += map(_message, run)
    reply_so_far = ""
    if conversation.continues:
        _check_continuable(conversation, output_format)
        reply_so_far = messages.pop().content

    # First, so that requests with the same tools or schema share a cached prefix.
    if instructions := _instructions(conversation.toolset, output_format):
        own = [messages.pop(0).content] if messages and messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join(own + instructions)))
    check_length(card, len(reply_so_far) + sum(len(message.content) + 1 for message in messages), "messages")
    return card.tokenizer.encode_chat(messages, reply_so_far)


def negative_conversation(conversation: Conversation) -> Conversation:
    turns = conversation.negative_turns or [turn for turn in conversation.turns if turn.role != "system"]
    if not turns:
        raise RequestError("with only system messages, guidance needs negative_messages", "negative_messages")
    return replace(conversation, turns=turns)


def _message(turn: Turn) -> Message:
    assert turn.role != "tool"
    calls = turn.calls if turn.role == "assistant" else ()
    return Message(turn.role, turn.text + "\n".join(map(tools.write_call, calls)))


def _check_continuable(conversation: Conversation, output_format: OutputFormat | None) -> None:
    param = "continue_final_message"
    if conversation.turns[-1].role != "assistant":
        raise RequestError(f"{param} needs the last message to be the assistant's", param)
    if output_format or conversation.toolset:
        raise RequestError(f"{param} cannot be combined with structured output or tools", param)


def _instructions(toolset: Toolset | None, output_format: OutputFormat | None) -> list[str]:
    found = [tools.instructions(toolset)] if toolset else []
    if isinstance(output_format, JsonFormat) and output_format.description is not None:
        schema = json.dumps(output_format.schema, ensure_ascii=False)
        found.append(
            f"{output_format.description}\nAnswer with JSON that follows this schema:\n{schema}".lstrip()
        )
    return found
