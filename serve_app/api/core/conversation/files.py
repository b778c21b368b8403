"""Reads a conversation's PDFs and recordings. What a tool gave stays in the history, so it is never fatal."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.images import Picture
from gemma_engine.system.recent import Recent
from gemma_engine.types import Sound
from serve_app.api.core.admission import Admission
from serve_app.api.core.conversation.attachments import Pdf, Recording, count_to_drop
from serve_app.api.core.conversation.content import Part, Unreadable
from serve_app.api.core.conversation.turns import Conversation, Role, Turn
from serve_app.media import decoders
from serve_app.media.documents import ScanError, read_pdf
from serve_app.media.recordings import read_recording
from serve_app.media.sandbox import MediaError

MAX_FILES = 64  # in one request
MAX_MINUTES = 30  # of one recording in a chat
REMEMBERED_BYTES = 64 << 20
TOO_OLD = "(An earlier file was left out here, to make room for later ones.)"

Hold = Callable[[int], None]
_Parts = Sequence[str | Picture | Sound]

# A chat sends all its files again at every turn, so what they gave is kept for a while, with its bytes.
_recent = Recent[tuple[_Parts, int]](REMEMBERED_BYTES)


async def with_files_read(
    admission: Admission, card: ModelCard, conversation: Conversation, scope: bytes
) -> Conversation:
    """Each file is a piece of work of its own, so that other keys get their turns between two."""
    files = _files_of(conversation)
    if not files:
        return conversation
    parts: dict[int, Sequence[Part]] = {id(file): [TOO_OLD] for file in _too_old(conversation, files)}
    reader = _Reader(admission, card, conversation.param, scope)
    for number, (turn, file) in enumerate(files, 1):
        if id(file) in parts:
            continue
        try:
            parts[id(file)] = await reader.parts_of(file, turn.role, f"file {number}")
        except RequestError:
            if turn.role in ("system", "user"):
                raise
            parts[id(file)] = [Unreadable("A PDF" if isinstance(file, Pdf) else "A recording").line]
    return await admission.run(partial(conversation.with_parts, parts), is_long=True, size=0)


def _files_of(conversation: Conversation) -> list[tuple[Turn, Pdf | Recording]]:
    turns = conversation.all_turns
    return [(turn, each) for turn in turns for each in turn.attachments if isinstance(each, Pdf | Recording)]


def _too_old(conversation: Conversation, files: list[tuple[Turn, Pdf | Recording]]) -> list[Pdf | Recording]:
    droppable = [file for turn, file in files if conversation.may_lose_attachments(turn)]
    extra = len(files) - MAX_FILES
    if extra > len(droppable):
        raise RequestError(f"there are {len(files)} files, and the limit is {MAX_FILES}", conversation.param)
    return droppable[: count_to_drop(len(droppable), lambda count: count >= extra)]


@dataclass(frozen=True)
class _Reader:
    admission: Admission
    card: ModelCard
    param: str
    scope: bytes

    async def parts_of(self, file: Pdf | Recording, role: Role, name: str) -> _Parts:
        if isinstance(file, Pdf):
            return await self._pdf(file, name)
        self.card.require_audio_tower(self.param)
        if role not in ("user", "tool"):
            raise RequestError("recordings can go only in the messages of users and tools", self.param)
        try:
            return await self._remembered(file.data, None, partial(_sound, file))
        except MediaError as error:
            raise RequestError(f"{name}, a recording, {error}", self.param, error.code) from None

    async def _pdf(self, file: Pdf, name: str) -> _Parts:
        can_see = bool(self.card.tower)
        name = f"{file.place}: {name}" if file.place else name
        param = file.place or self.param
        try:
            read = partial(read_pdf, file.data, file.detail, can_see)
            parts = await self._remembered(file.data, (file.detail, can_see), read)
        except ScanError as error:
            message = (
                f"{name}, a PDF, {error}, and this model takes no images: {self.card.no_images}. "
                'Choose a model that can see, or send the file with "detail": "none" to read its text alone'
            )
            raise RequestError(message, param, error.code) from None
        except MediaError as error:
            raise RequestError(f"{name}, a PDF, {error}", param, error.code) from None
        # Pictures are told apart by their identity, and a chat may have the same file twice.
        return [replace(part) if isinstance(part, Picture) else part for part in parts]

    async def _remembered(self, data: bytes, settings: Hashable, read: Callable[[Hold], _Parts]) -> _Parts:
        """A file is remembered within one cache scope, or the speed would tell who else has sent it."""
        admission = self.admission
        key = self.scope, settings, await admission.run(lambda: hashlib.sha256(data).digest(), size=0)
        if parts := _recalled(key, admission.hold):
            return parts
        work = partial(_read_once, key, read, admission.hold)
        return await admission.run(work, is_long=True, size=decoders.MEMORY_BYTES)


def _recalled(key: Hashable, hold: Hold) -> _Parts | None:
    if not (known := _recent.get(key)):
        return None
    parts, size = known
    hold(size)
    return parts


def _read_once(key: Hashable, read: Callable[[Hold], _Parts], hold: Hold) -> _Parts:
    if parts := _recalled(key, hold):  # another request has read it while this one waited
        return parts
    sizes = [1024]  # for the entry itself

    def hold_and_count(size: int) -> None:
        hold(size)
        sizes.append(size)

    parts = read(hold_and_count)
    if (size := sum(sizes)) <= REMEMBERED_BYTES // 2:
        _recent.keep(key, (parts, size), size)
    return parts


def _sound(recording: Recording, hold: Hold) -> _Parts:
    return [Sound(tuple(piece.clip for piece in read_recording(recording.data, MAX_MINUTES, hold)))]
