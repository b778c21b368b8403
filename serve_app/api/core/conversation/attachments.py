"""What a message holds besides text. Each has a mark in the text, where it stands."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gemma_engine.images import Picture
from gemma_engine.text.chat import AUDIO, IMAGE
from gemma_engine.types import Sound
from serve_app.media.documents import PageDetail

STEP = 16  # old attachments go so many at a time, so that the prompt's start seldom changes


@dataclass(frozen=True)
class Pdf:
    """It becomes texts and pictures before the prompt is made."""

    data: bytes = field(repr=False)
    detail: PageDetail = "auto"
    place: str = ""  # in the request, if an error about it must start with that


@dataclass(frozen=True)
class Recording:
    """Likewise, a `Sound`."""

    data: bytes = field(repr=False)


Attachment = Picture | Sound | Pdf | Recording


def mark_of(attachment: Attachment) -> str:
    return AUDIO if isinstance(attachment, Sound | Recording) else IMAGE


def count_to_drop(count: int, is_enough: Callable[[int], bool]) -> int:
    """Of so many attachments that may go, oldest first. The latest goes only if it must."""
    return next(filter(is_enough, [*range(0, count, STEP), max(0, count - 1)]), count)
