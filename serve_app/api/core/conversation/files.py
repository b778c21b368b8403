"""Reads a conversation's PDFs and recordings. What a tool gave stays in the history, so it is never fatal."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.images import Picture
from gemma_engine.system.recent import Recent
from gemma_engine.types import Sound
from serve_app.api.core.conversation.attachments import Pdf, Recording
from serve_app.api.core.conversation.content import Part, Unreadable
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.media.documents import ScanError, read_pdf
from serve_app.media.recordings import read_recording
from serve_app.media.sandbox import MediaError

MAX_FILES = 64  # in one request
MAX_MINUTES = 30  # of one recording in a chat
REMEMBERED_BYTES = 64 << 20
TOO_OLD = "(An earlier file was left out here, to make room for later ones.)"

Hold = Callable[[int], None]
_Parts = Sequence[str | Picture | Sound]


_recent = Recent[tuple[_Parts, int]](REMEMBERED_BYTES)  # each with its bytes


def _remembered(key: tuple, read: Callable[[Hold], _Parts], hold: Hold) -> _Parts:
    """A chat sends all its files again at every turn, so what they gave is kept for a while."""
    if known := _recent.get(key):
        parts, size = known
        hold(size)
        return parts
    sizes = [1024]  # for the entry itself

    def hold_and_count(size: int) -> None:
        hold(size)
        sizes.append(size)

    parts = read(hold_and_count)
    if (size := sum(sizes)) <= REMEMBERED_BYTES // 2:
        _recent.keep(key, (parts, size), size)
    return parts


def files_of(conversation: Conversation) -> list[tuple[Turn, Pdf | Recording]]:
    turns = conversation.all_turns
    return [(turn, each) for turn in turns for each in turn.attachments if isinstance(each, Pdf | Recording)]


def with_files_read(card: ModelCard, conversation: Conversation, scope: bytes, hold: Hold) -> Conversation:
    """`hold` is told the bytes that are kept, and may raise to stop the work."""
    param = conversation.param
    files = files_of(conversation)
    parts: dict[int, Sequence[Part]] = {}
    for number, (turn, file) in enumerate(files, 1):
        is_users = turn.role in ("system", "user")
        if number <= len(files) - MAX_FILES:
            if is_users and not conversation.truncates:
                raise RequestError(f"there are {len(files)} files, and the limit is {MAX_FILES}", param)
            parts[id(file)] = [TOO_OLD]
            continue
        try:
            parts[id(file)] = _read(card, turn, file, f"file {number}", param, scope, hold)
        except RequestError:
            if is_users:
                raise
            parts[id(file)] = [Unreadable("A PDF" if isinstance(file, Pdf) else "A recording").line]
    return conversation.with_parts(parts)


def _read(
    card: ModelCard, turn: Turn, file: Pdf | Recording, name: str, param: str, scope: bytes, hold: Hold
) -> _Parts:
    """A file is remembered within one cache scope, or the speed would tell who else has sent it."""
    key = scope, hashlib.sha256(file.data).digest()
    if isinstance(file, Recording):
        card.require_audio_tower(param)
        if turn.role not in ("user", "tool"):
            raise RequestError("recordings can go only in the messages of users and tools", param)
        try:
            return _remembered(key, lambda hold: [_sound(file, hold)], hold)
        except MediaError as error:
            raise RequestError(f"{name}, a recording, {error}", param, error.code) from None

    can_see = bool(card.tower)
    if file.place:
        name, param = f"{file.place}: {name}", file.place
    try:
        read = partial(read_pdf, file.data, file.detail, can_see)
        parts = _remembered((*key, file.detail, can_see), read, hold)
    except ScanError as error:
        message = (
            f"{name}, a PDF, {error}, and this model takes no images: {card.no_images}. "
            'Choose a model that can see, or send the file with "detail": "none" to read its text alone'
        )
        raise RequestError(message, param, error.code) from None
    except MediaError as error:
        raise RequestError(f"{name}, a PDF, {error}", param, error.code) from None
    return [replace(part) if isinstance(part, Picture) else part for part in parts]  # each has its identity


def _sound(recording: Recording, hold: Hold) -> Sound:
    return Sound(tuple(piece.clip for piece in read_recording(recording.data, MAX_MINUTES, hold)))
