"""A conversation in no protocol's words, and the prompt that the model reads for it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import takewhile
from typing import Any, TypeVar

from pydantic_core import from_json

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.images import ChatPrompt, check_pictures, encode_chat
from gemma_engine.text import Call, ChatOptions, Message
from gemma_engine.text.chat import IMAGE, THINKING_SWITCH
from gemma_engine.text.thoughts import leaves_thought_open
from serve_app.api.core import tools
from serve_app.api.core.admission import WORK_BYTES_PER_CHARACTER, Admission
from serve_app.api.core.output_format import JsonFormat, OutputFormat
from serve_app.api.core.reply_grammar import Thought
from serve_app.api.core.requests import INLINE_CHARACTERS, check_length
from serve_app.api.core.tools import Toolset
from serve_app.api.core.turns import Turn, with_results

T = TypeVar("T")

# Claude Code starts its system message with one that changes in every request, which would defeat the cache.
_CLIENT_HEADERS = re.compile(r"\A(?:x-anthropic-[\w-]+:.*\n*)+")


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    toolset: Toolset | None = None
    continues: bool = False  # the reply goes on from the last turn, which is the assistant's
    negative_turns: Sequence[Turn] | None = None  # for guidance; by default, all but the system's
    thinking: bool | None = None  # whether the reply should start with it
    variables: Mapping[str, Any] = field(default_factory=dict)  # others for the chat template
    param: str = "messages"  # what the protocol calls the turns
    today: date | None = None  # for the chat template; None reads the clock


async def work_on(
    admission: Admission, card: ModelCard, conversation: Conversation, work: Callable[[], T], is_long: bool
) -> T:
    """Work that makes its prompt. A few bytes can hold a huge picture, so the headers say what that takes."""
    turns = [*conversation.turns, *(conversation.negative_turns or ())]
    pictures = [picture for turn in turns for picture in turn.pictures]
    if not pictures:
        is_plain = not (conversation.toolset or conversation.variables or any(turn.calls for turn in turns))
        characters = sum(len(turn.text) + len(turn.thinking) + 64 for turn in turns)
        return await admission.run(work, is_long or not is_plain or characters > INLINE_CHARACTERS)

    def largest_decoding() -> int:
        chats = conversation.turns, conversation.negative_turns or ()
        groups = ([picture for turn in chat for picture in turn.pictures] for chat in chats)
        return max(check_pictures(card, group, conversation.param) for group in groups if group)

    _check_speakers(conversation)
    decoding_bytes = await admission.run(largest_decoding, is_long=True, size=admission.body_bytes)
    admission.check_work(decoding_bytes, "decoding an image")
    text_bytes = admission.body_bytes - sum(len(picture.data) for picture in pictures) * 4 // 3
    size = max(decoding_bytes, text_bytes * WORK_BYTES_PER_CHARACTER)
    return await admission.run(work, is_long=True, size=size)


def chat_prompt(
    card: ModelCard,
    conversation: Conversation,
    output_format: OutputFormat | None,
    cache_scope: bytes,
    hold: Callable[[int], None] = lambda _: None,
) -> ChatPrompt:
    """`hold` is told the bytes of pixels that it keeps."""
    toolset = conversation.toolset
    has_own_calls = card.tokenizer.calls is not None
    _check_speakers(conversation)
    turns = with_results(conversation.turns, conversation.param)
    messages = list(_messages(turns, has_own_calls))
    pictures = [picture for turn, results in turns for each in (turn, *results) for picture in each.pictures]
    reply_so_far = None
    if conversation.continues:
        _check_continuable(conversation, output_format, has_own_calls)
        reply_so_far = messages.pop()

    # First, so that requests with the same tools or schema share a cached prefix.
    if instructions := _instructions(None if has_own_calls else toolset, output_format):
        has_system = messages and messages[0].role == "system"
        system = messages.pop(0).content if has_system else card.tokenizer.preamble.system
        messages.insert(
            0, Message("system", "\n\n".join([system, *instructions] if system else instructions))
        )
    declared = [tool.declaration for tool in toolset.tools] if toolset and has_own_calls else []
    thinking = _thinking(card, conversation, output_format)
    variables = {**conversation.variables, **({} if thinking is None else {THINKING_SWITCH: thinking})}
    check_length(card, _characters(conversation, messages, declared), conversation.param)
    options = ChatOptions(declared, variables, conversation.today)
    return encode_chat(card, messages, pictures, options, reply_so_far, conversation.param, cache_scope, hold)


def thought_after(
    card: ModelCard, conversation: Conversation, output_format: OutputFormat | None, prompt: tuple[int, ...]
) -> Thought:
    tokenizer = card.tokenizer
    asked = _thinking(card, conversation, output_format)
    if not (syntax := tokenizer.thoughts):
        return "none"
    if leaves_thought_open(tokenizer, prompt):
        return "open"
    if tokenizer.thinks_by_default is None or tokenizer.decode(prompt[-3:]).endswith(
        syntax.close + syntax.gap
    ):
        return "none"
    return "optional" if (tokenizer.thinks_by_default if asked is None else asked) else "empty"


def negative_conversation(conversation: Conversation) -> Conversation:
    turns = conversation.negative_turns or [turn for turn in conversation.turns if turn.role != "system"]
    if not turns:
        raise RequestError("with only system messages, guidance needs negative_messages", "negative_messages")
    return replace(conversation, turns=turns)


def _thinking(card: ModelCard, conversation: Conversation, output_format: OutputFormat | None) -> bool | None:
    """None leaves it to the template."""
    if conversation.thinking is not None or not card.tokenizer.thoughts:
        return conversation.thinking
    if conversation.continues:
        last = conversation.turns[-1]
        return bool(last.thinking) or last.text.startswith(card.tokenizer.thoughts.open)
    # Whoever asks for a set form and says nothing of thinking has seldom left tokens for it.
    is_set = output_format or (conversation.toolset and conversation.toolset.required)
    return False if is_set and card.tokenizer.thinks_by_default else None


def _messages(turns: list[tuple[Turn, list[Turn]]], has_own_calls: bool) -> Iterator[Message]:
    for index, (turn, results) in enumerate(turns):
        if index == 0 and turn.role == "system":
            turn = replace(turn, text=_CLIENT_HEADERS.sub("", turn.text))
        yield _message(turn, has_own_calls)
        # No model has learnt to see an image inside a result, so those follow as the user's.
        texts = [each.text.replace(IMAGE, "(image)") for each in results]
        images = IMAGE * sum(len(each.pictures) for each in results)
        if has_own_calls:
            yield from (Message("tool", text, answers=number) for number, text in enumerate(texts))
        if written := ("" if has_own_calls else "\n".join(map(tools.write_result, texts))) + images:
            yield Message("user", written)


def _message(turn: Turn, has_own_calls: bool) -> Message:
    if not has_own_calls:
        return Message(turn.role, turn.text + "\n".join(map(tools.write_call, turn.calls)), turn.thinking)
    return Message(
        turn.role, turn.text, turn.thinking, [Call(c.name, _parsed(c.arguments)) for c in turn.calls]
    )


def _parsed(arguments: str) -> dict[str, Any] | str:
    with suppress(ValueError):
        if isinstance(value := from_json(arguments.strip() or "{}"), dict):
            return value
    return arguments


def _characters(conversation: Conversation, messages: list[Message], declared: Sequence[object]) -> int:
    """About how many the prompt has. Of thoughts, templates keep only those since the user last spoke."""
    recent = list(takewhile(lambda turn: turn.role != "user", reversed(conversation.turns)))
    texts = [message.content for message in messages] + [turn.thinking for turn in recent]
    texts += [str(call.arguments) for message in messages for call in message.calls]
    texts += map(str, declared)
    if conversation.continues:
        texts.append(conversation.turns[-1].text)
    return sum(len(text) + 1 for text in texts)


def _check_speakers(conversation: Conversation) -> None:
    if any(turn.pictures for turn in conversation.turns if turn.role in ("system", "assistant")):
        raise RequestError("images can go only in the messages of users and tools", conversation.param)


def _check_continuable(
    conversation: Conversation, output_format: OutputFormat | None, has_own_calls: bool
) -> None:
    param = "continue_final_message"
    if conversation.turns[-1].role != "assistant":
        raise RequestError(f"{param} needs the last message to be the assistant's", param)
    if output_format or conversation.toolset or (conversation.turns[-1].calls and has_own_calls):
        raise RequestError(
            "a last message of the assistant's cannot be continued with structured output or tools", param
        )


def _instructions(toolset: Toolset | None, output_format: OutputFormat | None) -> list[str]:
    found = [tools.instructions(toolset)] if toolset else []
    if isinstance(output_format, JsonFormat) and output_format.description is not None:
        schema = json.dumps(output_format.schema, ensure_ascii=False)
        found.append(
            f"{output_format.description}\nAnswer with JSON that follows this schema:\n{schema}".lstrip()
        )
    return found
