"""What a message holds besides text. Each has a mark in the text, where it stands."""

from dataclasses import dataclass, field

from gemma_engine.images import Picture
from gemma_engine.text.chat import AUDIO, IMAGE
from gemma_engine.types import Sound
from serve_app.media.documents import PageDetail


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
