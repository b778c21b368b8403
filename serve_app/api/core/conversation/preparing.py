"""Runs the work that makes a conversation's prompt, where its time and memory are counted."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from gemma_engine.core.card import ModelCard
from gemma_engine.images import check_pictures
from serve_app.api.core.admission import WORK_BYTES_PER_CHARACTER, Admission
from serve_app.api.core.conversation.pictures import with_readable_pictures
from serve_app.api.core.conversation.turns import Conversation
from serve_app.api.core.requests import INLINE_CHARACTERS

T = TypeVar("T")


async def work_on(
    admission: Admission, card: ModelCard, conversation: Conversation, work: Callable[[], T], is_long: bool
) -> T:
    """A few bytes can hold a huge picture, so the headers are first asked what decoding will take."""
    chats = [conversation, replace(conversation, turns=conversation.negative_turns or ())]
    turns = [turn for chat in chats for turn in chat.turns]
    pictures = [picture for turn in turns for picture in turn.pictures]
    if not pictures:
        is_plain = not (conversation.toolset or conversation.variables or any(turn.calls for turn in turns))
        characters = sum(len(turn.text) + len(turn.thinking) + 64 for turn in turns)
        return await admission.run(work, is_long or not is_plain or characters > INLINE_CHARACTERS)

    def largest_decoding() -> int:
        return max(_decoding_bytes(card, chat) for chat in chats)

    decoding_bytes = await admission.run(largest_decoding, is_long=True, size=admission.body_bytes)
    admission.check_work(decoding_bytes, "decoding an image")
    text_bytes = admission.body_bytes - sum(len(picture.data) for picture in pictures) * 4 // 3
    size = max(decoding_bytes, text_bytes * WORK_BYTES_PER_CHARACTER)
    return await admission.run(work, is_long=True, size=size)


def _decoding_bytes(card: ModelCard, conversation: Conversation) -> int:
    """The limits on all its pictures together do not hold yet if some may be dropped."""
    turns = with_readable_pictures(card, conversation).turns
    pictures = [picture for turn in turns for picture in turn.pictures]
    groups = [[picture] for picture in pictures] if conversation.truncates else [pictures]
    return max((check_pictures(card, group, conversation.param) for group in groups if group), default=0)
