"""The files that a row names, and their digest. The service opens no file, so a job reads them."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serve_app.batch.errors import RowError
from serve_app.media.kinds import HEAD_BYTES, Kind, kind_of
from serve_app.media.recordings import MAX_UPLOAD_BYTES

File = Path | str  # the second is a picture's data URL

_MAX_SENT_BYTES = 23 << 20  # in base64, what the largest body that the service takes can hold


def named_files(cell: Any, folder: Path) -> list[File]:
    """A cell holds a path, from `folder` if it is relative; or a data URL; or in JSONL, a list of those."""
    names = cell if isinstance(cell, list) else [cell]
    if not all(isinstance(name, str | None) for name in names):
        raise RowError("a file must be given as its path")
    # A file manager's "copy as path" puts quotes around it.
    return [_named_file(name.strip().strip('"'), folder) for name in names if name and name.strip()]


def check_file(path: Path) -> Kind | None:
    """Gives its kind, if it is there and within the limit for that."""
    with reading(path):
        if not path.is_file():
            raise RowError(f"there is no file {path}: give paths from the input's folder, or whole")
        with path.open("rb") as file:
            kind = kind_of(file.read(HEAD_BYTES))
        limit = _MAX_SENT_BYTES if kind in ("picture", None) else MAX_UPLOAD_BYTES
        if path.stat().st_size > limit:
            raise RowError(f"{path} is larger than the limit of {limit >> 20} MiB", "file_too_large")
        return kind


def with_picture_read(file: File) -> File:
    """A picture's path becomes its data URL, which is both digested and sent."""
    if isinstance(file, str) or check_file(file) != "picture":
        return file
    with reading(file):
        return data_url(file.read_bytes())


def identity_of(file: File) -> Any:
    """What enters a row's digest. Stored jobs know a picture by its part of the message."""
    if isinstance(file := with_picture_read(file), str):
        return image_part(file)
    with reading(file), file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def data_url(picture: bytes) -> str:
    return f"data:;base64,{base64.b64encode(picture).decode()}"  # its bytes tell its type


def image_part(url: str, detail: str = "auto") -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url} | ({} if detail == "auto" else {"detail": detail})}


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise RowError(f"cannot read {name}: {error}") from None


def _named_file(name: str, folder: Path) -> File:
    if name.startswith("data:"):
        return name
    if "://" in name:
        raise RowError(f"{name} is an address: download the file, and give its path")
    with reading(name):
        return folder / Path(name).expanduser()
