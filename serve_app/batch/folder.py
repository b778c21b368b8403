"""A folder as the input of a job: a row for each file in it, or below it."""

from collections.abc import Collection, Iterator
from pathlib import Path

from serve_app.batch.row import Cell, Original, Row
from serve_app.media.kinds import HEAD_BYTES, kind_of

COLUMN = "file"

_OF_THE_SYSTEM = ("thumbs.db", "desktop.ini", "__macosx", "icon\r")
_OF_TABLES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json")


def holds_documents(path: Path) -> bool:
    """Whether it is a folder, or else one document, which is then a job of one row."""
    if not path.is_file() or path.suffix.lower() in _OF_TABLES:
        return path.is_dir()
    with path.open("rb") as file:
        return kind_of(file.read(HEAD_BYTES)) not in (None, "zip") or path.suffix.lower() == ".docx"


def folder_rows(folder: Path, own_files: Collection[Path]) -> list[Row]:
    """In the order of their names. `own_files` are the job's, which may lie among the others."""
    if not folder.is_dir():
        return [_row(1, folder, folder.name)]
    skipped = {path.resolve() for path in own_files}
    paths = sorted(path for path in _walk(folder) if path.parent.resolve() / path.name not in skipped)
    return [_row(number, path, path.relative_to(folder).as_posix()) for number, path in enumerate(paths, 1)]


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        # "~$" starts the name of the lock on a document that is open in Office.
        if not (path.name.startswith((".", "~$")) or path.name.lower() in _OF_THE_SYSTEM):
            yield from _walk(path) if path.is_dir() and not path.is_symlink() else [path]


def _row(number: int, path: Path, name: str) -> Row:
    fault = f"{name} is a link to a folder, which is not followed" if path.is_dir() else None
    original = Original([COLUMN], {0: Cell(name, name)})
    return Row(number, {COLUMN: name, "custom_id": name}, fault, original, path)
