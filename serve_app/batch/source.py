"""The input of a job."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from serve_app.batch.errors import JobError, RowError
from serve_app.batch.files import check_file
from serve_app.batch.recipe import CHAT, Recipe, digest
from serve_app.batch.row import Original, Row


class Source:
    """The input, read through once before any work, so that what is wrong with the file is said at once."""

    def __init__(self, path: Path, recipe: Recipe, read_rows: Callable[[], Iterable[Row]]) -> None:
        self._path = path
        self._read_rows = read_rows
        self._version = self._current_version()
        self.count = 0
        self.delimiter = ","
        self.header: dict[tuple[str, int], None] = {}  # the columns of all its rows, in order
        content = hashlib.sha256()
        widest = Original()  # of the rows under the latest header
        first_fault = None
        usable = False
        for _, row in self.rows():
            self.count += 1
            self.delimiter = row.original.delimiter
            if row.original.header != widest.header or row.original.width > widest.width:
                widest = row.original
                self.header |= dict.fromkeys(numbered_header(widest))
            content.update(digest([row.cells, bool(row.fault)]).encode())
            if not usable:
                try:
                    for file in recipe.files_of(row):
                        if isinstance(file, Path):
                            check_file(file)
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

    def _current_version(self) -> tuple[int, int] | None:
        """A folder's files are listed once, and the output may be written among them."""
        status = self._path.stat()
        return None if self._path.is_dir() else (status.st_size, status.st_mtime_ns)


def numbered_header(row: Original) -> Iterator[tuple[str, int]]:
    """Each name with its count so far, since names may repeat, and cells may lie past the last."""
    seen: Counter[str] = Counter()
    for name in (*row.header, *[""] * (row.width - len(row.header))):
        seen[name] += 1
        yield name, seen[name]
