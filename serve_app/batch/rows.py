"""The rows of a JSONL, CSV or text file, however it was saved, one at a time."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from serve_app.batch.errors import JobError
from serve_app.text_files import open_text

ID_COLUMNS = ("custom_id", "id")

_HEADER_LINES = 50  # how far down a table's header may be
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_MAX_CELL = 32 << 20  # the largest body that the service takes
_UNDECODED = re.compile("[\udc80-\udcff]")
_FENCE = re.compile(r"```\w*")  # around data that was pasted from Markdown


@dataclass(frozen=True)
class Row:
    line: int  # where it starts in the file
    cells: dict[str, Any] = field(default_factory=dict)  # by `column_name`
    fault: str | None = None


def column_name(spelling: str) -> str:
    return re.sub(r"[\s_-]+", "_", spelling.strip().casefold())


def read_rows(path: Path, columns: frozenset[str], encoding: str | None = None) -> Iterator[Row]:
    """The rows that are not blank. `columns` are those that the job reads: a table's header names them."""
    lines = _lines(path, encoding)
    head = list(islice(lines, _HEADER_LINES))
    lines = chain(head, lines)
    first = next((line.strip() for line in head if _is_data(line)), None)
    if first is None and len(head) < _HEADER_LINES:
        return iter(())
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or not _json_row(0, first or "", columns).fault:
        if first and first.startswith("["):
            raise JobError(f"{path} is a JSON array: write one object a line, as `jq -c '.[]'` does")
        return (_json_row(number, line, columns) for number, line in enumerate(lines, 1) if _is_data(line))
    is_table = suffix in (".csv", ".tsv") or columns != {"prompt"}
    # Spreadsheets also save tables as .txt, with tabs.
    header = _find_header(path, head, columns, _DELIMITERS if is_table else "\t")
    if header and (is_table or header[1] == "\t"):
        return _table_rows(path, lines, columns, *header)
    if is_table:
        raise JobError(
            f"{path} has no header with the columns {', '.join(sorted(columns))} in its first "
            f"{_HEADER_LINES} lines: add one, or name the columns that it has in --template"
        )
    return (Row(number, {"prompt": line.strip()}) for number, line in enumerate(lines, 1) if _is_data(line))


def _is_data(text: str) -> bool:
    return bool(text.strip()) and not _FENCE.fullmatch(text.strip())


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    remedy = "save it as UTF-8 JSONL, CSV or text, or name its encoding, as in --encoding cp1252"
    try:
        with open_text(path, encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise JobError(f"line {number} of {path} holds a NUL byte: remove it, or {remedy}")
                if _UNDECODED.search(line):
                    raise JobError(f"line {number} of {path} is not {file.encoding} text: {remedy}")
                # Files that were joined have marks in the middle, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except (UnicodeError, LookupError):
        raise JobError(f"{path} cannot be read as {encoding or 'text'}: {remedy}") from None


def _json_row(number: int, line: str, columns: frozenset[str]) -> Row:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        return Row(number, fault=f"not JSON ({error.msg}: character {error.pos + 1})")
    except (ValueError, RecursionError):
        return Row(number, fault="the JSON is nested too deeply, or holds too long a number")
    if not isinstance(record, dict):
        return Row(number, fault="not a JSON object")
    names = [column_name(key) for key in record]
    if twice := _repeated(names, columns):
        return Row(number, fault=f"two keys are spelt like {twice!r}")
    return Row(number, dict(zip(names, record.values(), strict=True)))


def _repeated(names: list[str], columns: frozenset[str]) -> str | None:
    return next((name for name in (*sorted(columns), *ID_COLUMNS) if names.count(name) > 1), None)


def _find_header(
    path: Path, head: list[str], columns: frozenset[str], delimiters: str
) -> tuple[int, str] | None:
    """The count of lines above the header, and the delimiter."""
    csv.field_size_limit(_MAX_CELL)
    found = []
    for above, line in enumerate(head):
        for delimiter in (_NO_DELIMITER, *delimiters):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if columns <= set(map(column_name, cells)):
                found.append((above, delimiter))
                break
    if len(found) > 1 and found[0][1] == _NO_DELIMITER != found[1][1]:
        raise JobError(
            f"line {found[0][0] + 1} or line {found[1][0] + 1} could be the header of {path}: "
            "delete the first if it is a title, or else put the second in quotes"
        )
    return found[0] if found else None


def _table_rows(
    path: Path, lines: Iterator[str], columns: frozenset[str], above: int, delimiter: str
) -> Iterator[Row]:
    # Strict, or one stray quote would silently swallow the rows below it.
    table = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        names = [column_name(cell) for cell in next(table)]
        if twice := _repeated(names, columns):
            raise JobError(f"line {line} of {path} has two columns called {twice!r}: rename one")
        width = max(index for index, name in enumerate(names, 1) if name)
        line = above + table.line_num + 1
        for cells in table:
            cells = [cell.strip() for cell in cells]
            is_header = list(map(column_name, cells)) == names  # joined files repeat it
            if _is_data("".join(cells)) and not is_header:
                fault = None
                if any(cells[width:]) and len(cells) > len(names):
                    fault = (
                        f"{len(cells)} cells under {len(names)} columns: quote text with {delimiter!r} in it"
                    )
                yield Row(line, dict(zip(names, cells, strict=False)), fault)
            line = above + table.line_num + 1
    except csv.Error:
        raise JobError(
            f"the quotes of the row at line {line} of {path} leave it unclear where the row ends: "
            'put the whole cell in quotes, and write each quote inside it as ""'
        ) from None
