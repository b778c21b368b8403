"""A message's content as any protocol spells it: text, or parts of text and images."""

import binascii
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import BeforeValidator, PlainValidator

from gemma_engine.images import Picture
from gemma_engine.text.chat import IMAGE
from gemma_engine.types import Detail
from serve_app.api.core.schema import Schema

_TEXT_KEYS = dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
) | {"refusal": "refusal"}
_IMAGE_TYPES = ("image_url", "input_image", "image")  # of chat completions, Responses and Messages
_SEND_DATA = "this server fetches and opens nothing: send the image itself, as data:image/png;base64,..."
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Content:
    text: str = ""  # with `IMAGE` in the place of each picture
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[str | Picture]) -> "Content":
        """A line break goes between two texts, and nothing beside a picture."""
        pieces: list[str] = []
        pictures = []
        for part in parts:
            if isinstance(part, Picture):
                pictures.append(part)
                pieces.append(IMAGE)
            else:
                pieces += ["\n", part] if pieces and pieces[-1] != IMAGE else [part]
        return cls("".join(pieces), tuple(pictures))


class TextPart(Schema):
    type: Literal["text"]
    text: str


class ImageUrl(Schema):
    url: str
    detail: Detail = "auto"


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl


def read_source(source: Any) -> Picture:
    """Of one of Anthropic's image blocks."""
    if not (isinstance(source, dict) and source.get("type") == "base64"):
        raise ValueError(
            'this server fetches nothing: send the image itself, in a source of the type "base64"'
        )
    return Picture(_from_base64(source.get("data")))


def _read_content(content: Any) -> Content:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string, or a list of parts")
    return Content(content) if isinstance(content, str) else Content.of(map(_read_part, content))


def _read_text(content: Any) -> str:
    if (found := _read_content(content)).pictures:
        raise ValueError("only text can go here, not images")
    return found.text


def _read_part(part: Any) -> str | Picture:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if kind in _IMAGE_TYPES:
        return read_source(part.get("source")) if kind == "image" else _read_url(part)
    if kind not in _TEXT_KEYS:
        raise ValueError("only parts of text and images are supported, not audio, video or files")
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise ValueError('each part needs a string in "text"')
    return text


def _read_url(part: dict[str, Any]) -> Picture:
    given = part.get("image_url")
    fields = part | (given if isinstance(given, dict) else {"url": given})
    url = fields.get("url")
    detail = fields.get("detail") or "auto"
    if detail not in get_args(Detail):
        raise ValueError(f"an image's detail must be one of {', '.join(get_args(Detail))}")
    if not isinstance(url, str):
        raise ValueError(f"an image has no url, and {_SEND_DATA}")
    header, _, data = url.lstrip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ValueError(_SEND_DATA)
    return Picture(_from_base64(data), cast(Detail, detail))


def _from_base64(text: Any) -> bytes:
    """In either alphabet, with or without padding and the line breaks that `base64` writes."""
    try:
        data = text.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except (AttributeError, binascii.Error):
        raise ValueError("an image's data is not valid base64") from None


TextContent = Annotated[str, BeforeValidator(_read_text, str | list[TextPart])]
MixedContent = Annotated[Content, PlainValidator(_read_content, str | list[TextPart | ImagePart])]
