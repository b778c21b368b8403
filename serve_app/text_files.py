"""Text files, as people save them."""

import io
import json
from pathlib import Path

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the encodings that a byte-order mark gives


def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 and UTF-32 tell themselves apart. A byte-order mark overrides `encoding`."""
    file = path.expanduser().open("rb")
    found = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, encoding if encoding and found not in _MARKED else found, errors)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
