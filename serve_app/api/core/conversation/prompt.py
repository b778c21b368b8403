"""The prompt that the model reads for a conversation."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, takewhile

from gemma_engine.chat_prompt import ChatPrompt, encode_chat
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.images import Picture
from gemma_engine.images.decoding import PictureError
from gemma_engine.text import Call, ChatOptions, Message
from gemma_engine.text.chat import AUDIO, IMAGE, MARKS, THINKING_SWITCH
from gemma_engine.text.thoughts import leaves_thought_open
from gemma_engine.types import Sound
from serve_app.api.core.conversation.pictures import with_readable_pictures, without_damaged
from serve_app.api.core.conversation.turns import Conversation, Turn, with_results
from serve_app.api.core.output_format import JsonFormat, OutputFormat
from serve_app.api.core.reply_grammar import Thought
from serve_app.api.core.requests import check_length
from serve_app.api.core.tools.toolset import Toolset, describe_tools, write_call, write_result

# Claude Code starts its system message with one that changes in every request, which would defeat the cache.
_CLIENT_HEADERS = re.compile(r"\A(?:x-anthropic-[\w-]+:.*\n*)+")


def chat_prompt(
    card: ModelCard,
    conversation: Conversation,
    output_format: OutputFormat | None,
    cache_scope: bytes,
    hold: Callable[[int], None] = lambda _: None,
) -> ChatPrompt:
    """`hold` is told the bytes of pixels that it keeps."""
    conversation = with_readable_pictures(card, conversation)
    while True:
        try:
            return _encode(card, conversation, output_format, cache_scope, hold)
        except PictureError as error:
            conversation = without_damaged(conversation, error)


def _encode(
    card: ModelCard,
    conversation: Conversation,
    output_format: OutputFormat | None,
    cache_scope: bytes,
    hold: Callable[[int], None],
) -> ChatPrompt:
    toolset = conversation.toolset
    has_own_calls = card.tokenizer.calls is not None
    turns = with_results(conversation.turns)
    messages = list(_messages(turns, has_own_calls))
    attached = (each.attachments for turn, results in turns for each in (turn, *results))
    shown = [each for each in chain(*attached) if isinstance(each, Picture | Sound)]
    reply_so_far = None
    if conversation.continues:
        _check_continuable(conversation, output_format)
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
    return encode_chat(card, messages, shown, options, reply_so_far, conversation.param, cache_scope, hold)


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
        if has_own_calls:
            yield from (Message("tool", each.text, answers=number) for number, each in enumerate(results))
        elif results:  # no such model has learnt to see an image inside a result, so those follow it
            texts = (
                write_result(each.text.replace(IMAGE, "(image)").replace(AUDIO, "(audio)"))
                for each in results
            )
            marks = (mark for each in results for mark in MARKS.findall(each.text))
            yield Message("user", "\n".join(texts) + "".join(marks))


def _message(turn: Turn, has_own_calls: bool) -> Message:
    if not has_own_calls:
        return Message(turn.role, turn.text + "\n".join(map(write_call, turn.calls)), turn.thinking)
    calls = [Call(call.name, call.parsed_arguments) for call in turn.calls]
    return Message(turn.role, turn.text, turn.thinking, calls)


def _characters(conversation: Conversation, messages: list[Message], declared: Sequence[object]) -> int:
    """About how many the prompt has. Of thoughts, templates keep only those since the user last spoke."""
    recent = list(takewhile(lambda turn: turn.role != "user", reversed(conversation.turns)))
    texts = [message.content for message in messages] + [turn.thinking for turn in recent]
    texts += [str(call.arguments) for message in messages for call in message.calls]
    texts += map(str, declared)
    if conversation.continues:
        texts.append(conversation.turns[-1].text)
    return sum(len(text) + 1 for text in texts)


def _check_continuable(conversation: Conversation, output_format: OutputFormat | None) -> None:
    param = "continue_final_message"
    if conversation.turns[-1].role != "assistant":
        raise RequestError(f"{param} needs the last message to be the assistant's", param)
    if (
        output_format
        or (conversation.toolset and conversation.toolset.required)
        or conversation.turns[-1].calls
    ):
        message = (
            "a last message of the assistant's cannot be continued with structured output, or with a call"
        )
        raise RequestError(message, param)


def _instructions(toolset: Toolset | None, output_format: OutputFormat | None) -> list[str]:
    found = [describe_tools(toolset)] if toolset else []
    if isinstance(output_format, JsonFormat) and output_format.description is not None:
        schema = json.dumps(output_format.schema, ensure_ascii=False)
        found.append(
            f"{output_format.description}\nAnswer with JSON that follows this schema:\n{schema}".lstrip()
        )
    return found
