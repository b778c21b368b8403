"""The input of a job."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from serve_app.batch.cells import CellReader
from serve_app.batch.errors import JobError, RowError
from serve_app.batch.recipe import CHAT, Recipe, digest
from serve_app.batch.row import Original, Row
from serve_app.batch.rows import read_rows


class Source:
    """The input, read through once before any work, so that what is wrong with the file is said at once."""

    def __init__(
        self, path: Path, recipe: Recipe, encoding: str | None, sheet: str | None, read_cell: CellReader
    ) -> None:
        if not path.is_file():
            raise JobError(f"{path} is not a file: name one, and save a pipe's output to a file first")
        self._path = path
        self._read_rows = partial(read_rows, path, recipe.columns, encoding, sheet, read_cell)
        self._version = self._current_version()
        self.count = 0
        self.delimiter = ","
        self.header: dict[tuple[str, int], None] = {}  # the columns of all its rows, in order
        content = hashlib.sha256()
        first_fault = None
        usable = False
        for _, row in self.rows():
            self.count += 1
            self.delimiter = row.original.delimiter
            self.header |= dict.fromkeys(numbered_header(row.original))
            content.update(digest([row.cells, bool(row.fault)]).encode())
            if not usable:
                try:
                    recipe.request(row, "", CHAT)
                    usable = True
                except RowError as error:
                    first_fault = first_fault or f" (line {row.line}: {error})"
        if not usable:
            raise JobError(f"{path} has no row that can be run{first_fault or ''}")
        self.digest = content.hexdigest()

    def rows(self) -> Iterator[tuple[int, Row]]:
        for numbered in enumerate(self._read_rows(), 1):
            self._check_unchanged()
            yield numbered
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise JobError(f"{self._path} changed while the job ran: restore it, or choose another -o")

    def _current_version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def numbered_header(row: Original) -> Iterator[tuple[str, int]]:
    """Each name with its count so far, since names may repeat, and cells may lie past the last."""
    seen: Counter[str] = Counter()
    for name in (*row.header, *[""] * (len(row.cells) - len(row.header))):
        seen[name] += 1
        yield name, seen[name]
