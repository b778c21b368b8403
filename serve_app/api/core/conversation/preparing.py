"""Runs the work that makes a conversation's prompt, where its time and memory are counted."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import partial
from typing import TypeVar

from fastapi import Request

from gemma_engine.core.card import ModelCard
from gemma_engine.images import check_pictures
from gemma_engine.types import Sound
from serve_app.api.core.admission import WORK_BYTES_PER_CHARACTER, Admission, admission_of
from serve_app.api.core.conversation.files import with_files_read
from serve_app.api.core.conversation.pictures import with_readable_pictures
from serve_app.api.core.conversation.turns import Conversation
from serve_app.api.core.dates import today_for
from serve_app.api.core.requests import INLINE_CHARACTERS
from serve_app.api.core.schema import WorkBody

T = TypeVar("T")
Body = TypeVar("Body", bound=WorkBody)


async def read_conversation(
    request: Request, body: Body, card: ModelCard, translate: Callable[[Body, ModelCard, date], Conversation]
) -> Conversation:
    """This at most copies the texts. Counted as tokenising is, a photo would wait for all other work."""
    admission = admission_of(request)
    work = partial(translate, body, card, today_for(request, body.today))
    return await admission.run(work, size=admission.body_bytes)


async def work_on(
    admission: Admission,
    card: ModelCard,
    conversation: Conversation,
    cache_scope: bytes,
    work: Callable[[Conversation], T],
    is_long: bool,
) -> T:
    """`work` is given the conversation with its files read."""
    turns = conversation.all_turns
    attachments = [each for turn in turns for each in turn.attachments]
    if not attachments:
        is_plain = not (conversation.toolset or conversation.variables or any(turn.calls for turn in turns))
        characters = sum(len(turn.text) + len(turn.thinking) + 64 for turn in turns)
        is_long = is_long or not is_plain or characters > INLINE_CHARACTERS
        return await admission.run(partial(work, conversation), is_long)

    conversation = await with_files_read(admission, card, conversation, cache_scope)

    # A few bytes can hold a huge picture, so the headers are first asked what decoding will take.
    chats = [conversation, replace(conversation, turns=conversation.negative_turns or ())]
    decoding_bytes = await admission.run(
        lambda: max(_decoding_bytes(card, chat) for chat in chats), is_long=True, size=admission.body_bytes
    )
    admission.check_work(decoding_bytes, "decoding an image")
    in_base64 = sum(len(each.data) for each in attachments if not isinstance(each, Sound)) * 4 // 3
    text_bytes = max(admission.body_bytes - in_base64, sum(len(turn.text) for turn in conversation.all_turns))
    size = max(decoding_bytes, text_bytes * WORK_BYTES_PER_CHARACTER)
    return await admission.run(partial(work, conversation), is_long=True, size=size)


def _decoding_bytes(card: ModelCard, conversation: Conversation) -> int:
    """With truncation, its pictures need not all fit the context, so each is checked alone."""
    turns = with_readable_pictures(card, conversation).turns
    pictures = [picture for turn in turns for picture in turn.pictures]
    groups = [[picture] for picture in pictures] if conversation.truncates else [pictures]
    return max((check_pictures(card, group, conversation.param) for group in groups if group), default=0)
