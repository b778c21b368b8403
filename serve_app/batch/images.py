"""The image files that a row names, as parts of a message. The service opens no file, so they are sent."""

import base64
from pathlib import Path
from typing import Any

from serve_app.batch.errors import RowError

_MAX_BYTES = 23 << 20  # in base64, what the largest body that the service takes can hold


def image_parts(cell: Any, folder: Path) -> list[dict[str, Any]]:
    """A cell holds a path, from `folder` if it is relative; or a data URL; or in JSONL, a list of those."""
    names = cell if isinstance(cell, list) else [cell]
    if not all(isinstance(name, str | None) for name in names):
        raise RowError("an image must be given as its path")
    # A file manager's "copy as path" puts quotes around it.
    urls = [_data_url(name.strip().strip('"'), folder) for name in names if name and name.strip()]
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def _data_url(name: str, folder: Path) -> str:
    if name.startswith("data:"):
        return name
    if "://" in name:
        raise RowError(f"{name} is an address: download the image, and give its path")
    try:
        path = folder / Path(name).expanduser()
        if not path.is_file():
            raise RowError(f"there is no image file {path}: give paths from the input's folder, or whole")
        if path.stat().st_size > _MAX_BYTES:
            raise RowError(f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB: scale it down")
        return f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}"  # its bytes tell its type
    except (OSError, RuntimeError) as error:
        raise RowError(f"cannot read the image {name}: {error}") from None
