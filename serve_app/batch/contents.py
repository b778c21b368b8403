"""What a file says, as the texts and pictures of a message."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemma_engine.images import Picture
from serve_app.batch.errors import RowError
from serve_app.batch.files import File, check_file, data_url, image_part, reading, with_picture_read
from serve_app.media.documents import PageDetail, ScanError, read_pdf, read_tiff, read_word
from serve_app.media.sandbox import MediaError
from serve_app.text_files import open_text

Part = str | dict[str, Any]  # a text, or a picture as the API takes it

_KINDS = "a PDF, a picture (JPEG, PNG, GIF, WebP, TIFF or BMP), a recording, a .docx file or text"
_NEVER_TEXT = (".pdf", ".docx", ".doc", ".jpg", ".jpeg", ".png", ".tif", ".tiff", ".mp3", ".wav", ".m4a")


@dataclass(frozen=True)
class Reader:
    can_see: bool  # whether the job's requests may have pictures
    detail: PageDetail = "auto"
    encoding: str | None = None

    def parts(self, file: File) -> list[Part]:
        """Of anything but a recording, which only the service can read."""
        if isinstance(file := with_picture_read(file), str):
            return [self._picture(file)]
        try:
            with reading(file):
                return self._parts(file)
        except ScanError as error:
            remedy = (
                "use a model that can see, without --choices; or add --detail none to read its text alone"
            )
            raise RowError(f"{file.name} {error}: {remedy}", error.code) from None
        except MediaError as error:
            raise RowError(f"{file.name} {error}", error.code) from None

    def _parts(self, path: Path) -> list[Part]:
        match check_file(path):
            case "tiff":
                return [self._picture(data_url(page)) for page in read_tiff(path.read_bytes())]
            case "pdf":
                return [
                    image_part(data_url(part.data), part.detail) if isinstance(part, Picture) else part
                    for part in read_pdf(path.read_bytes(), self.detail, self.can_see)
                ]
            case "zip":
                text = read_word(path.read_bytes())
            case _:
                text = self._text(path)
        if not text.strip():
            raise MediaError("has no text" if path.stat().st_size else "is empty")
        return [text.strip()]

    def _picture(self, url: str) -> Part:
        return image_part(url, "auto" if self.detail == "none" else self.detail)

    def _text(self, path: Path) -> str:
        with open_text(path, self.encoding, errors="surrogateescape") as file:
            try:
                text = file.read()
                # Such as a page of HTML, that a failed download has left under the name that was wanted.
                is_misnamed = text and path.suffix.lower() in _NEVER_TEXT
                if "\0" in text or is_misnamed:
                    raise MediaError(f"is damaged, or is not {_KINDS}")
                text.encode()
            except UnicodeError:
                remedy = "name its encoding, as in --encoding cp1252"
                raise MediaError(f"is not {file.encoding} text: {remedy}") from None
        return text.removesuffix("\x1a")
