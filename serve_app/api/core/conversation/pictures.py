"""A picture that a tool gave stays in the history. If the model cannot see it, it must not be fatal."""

import math
from itertools import accumulate

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.images import Picture
from gemma_engine.images.decoding import PictureError, read_header
from gemma_engine.images.limits import MAX_IMAGES, MAX_TOTAL_PIXELS
from serve_app.api.core.conversation.attachments import count_to_drop
from serve_app.api.core.conversation.content import Unreadable
from serve_app.api.core.conversation.turns import Conversation

UNREADABLE = Unreadable("An image").line
TOO_OLD = "(An earlier image was left out here, to make room for later ones.)"


def with_readable_pictures(card: ModelCard, conversation: Conversation) -> Conversation:
    """As far as their headers tell. What is wrong with a user's own picture is left to be refused."""
    lines: dict[int, list[str]] = {}
    sizes: list[int] = []  # in pixels, of all that would be shown
    droppable: list[tuple[Picture, int]] = []
    for turn in conversation.turns:
        if turn.pictures and turn.role == "system":
            raise RequestError("images can go only in the messages of users and tools", conversation.param)
        for picture in turn.pictures:
            size = _count_pixels(picture) if card.tower and turn.role != "assistant" else 0
            if not size and turn.role != "user":
                lines[id(picture)] = [UNREADABLE]
                continue
            sizes.append(size)
            if conversation.may_lose_attachments(turn):
                droppable.append((picture, size))

    extra_pixels = sum(sizes) - MAX_TOTAL_PIXELS
    freed = [0, *accumulate(size for _, size in droppable)]
    count = count_to_drop(len(droppable), lambda n: len(sizes) - n <= MAX_IMAGES and freed[n] >= extra_pixels)
    lines |= {id(picture): [TOO_OLD] for picture, _ in droppable[:count]}
    return conversation.with_parts(lines) if lines else conversation


def without_damaged(conversation: Conversation, error: PictureError) -> Conversation:
    """For a picture that failed as it was decoded. Raises the error again if it was a user's."""
    results = (turn for turn in conversation.turns if turn.role == "tool")
    if not any(picture is error.picture for turn in results for picture in turn.pictures):
        raise error
    return conversation.with_parts({id(error.picture): [UNREADABLE]})


def _count_pixels(picture: Picture) -> int:
    try:
        return math.prod(read_header(picture, "", "").size)
    except PictureError:
        return 0
