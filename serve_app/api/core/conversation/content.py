"""A message's content as any protocol spells it: text, or parts of text, images, recordings and files."""

import binascii
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationInfo

from gemma_engine.images import Picture
from gemma_engine.text.chat import AUDIO, IMAGE
from gemma_engine.types import Detail
from serve_app.api.core.conversation.attachments import Attachment, Pdf, Recording, mark_of
from serve_app.api.core.conversation.hosted import readable_json
from serve_app.api.core.schema import Schema
from serve_app.media.documents import PAGE_DETAILS
from serve_app.media.kinds import kind_of

_TEXT_KEYS = dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
) | {"refusal": "refusal"}
_SEND_DATA = "this server fetches and opens nothing: send the image itself, as data:image/png;base64,..."
_SEND_SOURCE = 'this server fetches nothing: send the image itself, in a source of the type "base64"'
_SEND_FILE = "this server fetches and stores nothing: send the file itself, in base64"
_SUPPORTED = "only text, images, recordings and PDFs are supported, not video or other files"
_TEXT_FILES = ("text/", "application/json", "application/xml")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Unreadable(NamedTuple):
    """A user is told the `reason`. From a tool it must not be fatal, since it stays in the history."""

    what: str
    reason: str = _SUPPORTED

    @property
    def line(self) -> str:
        return f"({self.what} was left out here, because it cannot be read.)"


Part = str | Attachment | Unreadable


@dataclass(frozen=True)
class Content:
    text: str = ""  # with a mark in the place of each attachment, and a line for what is unreadable
    attachments: tuple[Attachment, ...] = ()
    fault: str = ""  # why the first of those cannot be read

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Content":
        return cls.joined(map(cls._of_part, parts))

    @classmethod
    def joined(cls, contents: Iterable["Content"]) -> "Content":
        """A line break goes between two texts, and nothing beside an attachment."""
        pieces: list[str] = []
        attachments: list[Attachment] = []
        fault = ""
        for each in contents:
            if pieces and not (pieces[-1].endswith((IMAGE, AUDIO)) or each.text.startswith((IMAGE, AUDIO))):
                pieces.append("\n")
            pieces.append(each.text)
            attachments += each.attachments
            fault = fault or each.fault
        return cls("".join(pieces), tuple(attachments), fault)

    @classmethod
    def _of_part(cls, part: Part) -> "Content":
        if isinstance(part, Attachment):
            return cls(mark_of(part), (part,))
        return cls(part) if isinstance(part, str) else cls(part.line, fault=part.reason)


# These only describe the parts in /openapi.json. `read_content` does the reading.
class TextPart(Schema):
    type: Literal["text"]
    text: str


class ImageUrl(Schema):
    url: str
    detail: Detail = "auto"


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl


class InputAudio(Schema):
    data: str


class AudioPart(Schema):
    type: Literal["input_audio"]
    input_audio: InputAudio


class File(Schema):
    file_data: str
    filename: str = ""


class FilePart(Schema):
    type: Literal["file"]
    file: File


def read_content(content: Any) -> Content:
    return Content(content) if isinstance(content, str) else Content.of(_read_parts(content))


def read_picture(data: Any, detail: Detail = "auto") -> Picture | Unreadable:
    """From base64."""
    if (file := _from_base64(data)) is None:
        return Unreadable("An image", "an image's data is not valid base64")
    return Picture(file, detail)


def read_picture_or_recording(data: Any) -> Picture | Recording | Unreadable:
    found = read_picture(data)
    return (
        Recording(found.data) if isinstance(found, Picture) and kind_of(found.data) == "recording" else found
    )


def _read_text(content: Any) -> str:
    found = read_content(content)
    if found.attachments or found.fault:
        raise ValueError("only text can go here, not images or files" if found.attachments else found.fault)
    return found.text


def _check_readable(content: Content, info: ValidationInfo) -> Content:
    if content.fault and info.data.get("role") in ("system", "developer", "user"):
        raise ValueError(content.fault)
    return content


def _read_parts(content: Any) -> Iterator[Part]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, list):
        for part in content:
            yield from _read_part(part if isinstance(part, dict) else {})
    else:
        raise ValueError("it must be a string, or a list of parts")


def _read_part(part: dict[str, Any]) -> Iterator[Part]:
    match kind := str(part.get("type")):
        case _ if kind in _TEXT_KEYS:
            if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
                raise ValueError('each part needs a string in "text"')
            yield text
        case "image_url" | "input_image" | "computer_screenshot":
            yield _read_url(part)
        case "image":
            source = _fields(part, "source")
            is_here = source.get("type") == "base64"
            yield read_picture(source.get("data")) if is_here else Unreadable("An image", _SEND_SOURCE)
        case "document":
            yield from _texts(part, "title", "context")
            yield from _read_document(part, _fields(part, "source"))
        case "search_result":
            yield from _texts(part, "title", "source")
            yield from _read_parts(part.get("content") or "")
        case "file" | "input_file":
            yield from _read_file(part | _fields(part, "file"))
        case "input_audio":
            yield _read_recording((part | _fields(part, "input_audio")).get("data"))
        case "audio_url":
            yield _read_recording(_fields(part, "audio_url").get("url") or part.get("audio_url"))
        case "tool_reference" | "browser_state":
            yield readable_json(part)
        case _:
            yield Unreadable("A recording" if "audio" in kind or "video" in kind else "An attachment")


def _fields(part: dict[str, Any], key: str) -> dict[str, Any]:
    return part[key] if isinstance(part.get(key), dict) else {}


def _texts(part: dict[str, Any], *keys: str) -> list[str]:
    return [part[key] for key in keys if isinstance(part.get(key), str) and part[key]]


def _read_document(part: dict[str, Any], source: dict[str, Any]) -> Iterator[Part]:
    if source.get("type") in ("text", "content"):
        yield from _read_parts(source.get("data") or source.get("content") or "")
    else:
        yield _file_part(source.get("data"), str(source.get("media_type")), part.get("detail"))


def _read_file(fields: dict[str, Any]) -> Iterator[Part]:
    yield from _texts(fields, "filename")
    media_type, data = _split_data(fields.get("file_data"))
    yield _file_part(data, media_type, fields.get("detail"))


def _file_part(data: Any, media_type: str, detail: Any) -> Part:
    if (file := _from_base64(data)) is None:
        return Unreadable("A PDF" if media_type == "application/pdf" else "A file", _SEND_FILE)
    if media_type.startswith(_TEXT_FILES):
        with suppress(UnicodeError):
            return file.decode("utf-8-sig")
        return Unreadable("A file", "a file of text must be in UTF-8")
    if (detail := detail or "auto") not in PAGE_DETAILS:
        raise ValueError(f"a file's detail must be one of {', '.join(PAGE_DETAILS)}")
    kind = kind_of(file)
    if kind == "picture" and detail != "none":
        return Picture(file, detail)
    if kind == "recording":
        return Recording(file)
    return Pdf(file, detail) if kind == "pdf" or media_type == "application/pdf" else Unreadable("A file")


def _read_recording(data: Any) -> Recording | Unreadable:
    """The `format` that comes with it is often wrong, and its bytes tell."""
    file = _from_base64(_split_data(data)[1])
    return Unreadable("A recording", _SEND_FILE) if file is None else Recording(file)


def _split_data(data: Any) -> tuple[str, Any]:
    """The media type and the base64, of a data URL or of base64 alone."""
    media_type, inside = _split_url(data) if isinstance(data, str) else ("", None)
    return media_type, data if inside is None else inside


def _read_url(part: dict[str, Any]) -> Picture | Unreadable:
    fields = part | (_fields(part, "image_url") or {"url": part.get("image_url")})
    detail = fields.get("detail") or "auto"
    if detail not in get_args(Detail):
        raise ValueError(f"an image's detail must be one of {', '.join(get_args(Detail))}")
    if not isinstance(url := fields.get("url"), str):
        return Unreadable("An image", f"an image has no url, and {_SEND_DATA}")
    _, data = _split_url(url)
    return Unreadable("An image", _SEND_DATA) if data is None else read_picture(data, cast(Detail, detail))


def _split_url(url: str) -> tuple[str, str | None]:
    """The media type and the base64 of a data URL. Any other has neither."""
    header, _, data = url.lstrip().partition(",")
    header = header.lower()
    if header.startswith("data:") and header.endswith(";base64"):
        return header.removeprefix("data:").partition(";")[0], data
    return "", None


def _from_base64(text: Any) -> bytes | None:
    """In either alphabet, with or without padding and the line breaks that `base64` writes."""
    try:
        data = text.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except (AttributeError, binascii.Error):
        return None


TextContent = Annotated[str, BeforeValidator(_read_text, str | list[TextPart])]
ResultContent = Annotated[
    Content, PlainValidator(read_content, str | list[TextPart | ImagePart | AudioPart | FilePart])
]
MessageContent = Annotated[ResultContent, AfterValidator(_check_readable)]  # of a schema with a `role`
