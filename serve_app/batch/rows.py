"""The rows of the input, one at a time. JSONL, CSV and text are read here, however they were saved."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from serve_app.batch.cells import CellReader, read_cell
from serve_app.batch.errors import JobError
from serve_app.batch.parquet import parquet_rows
from serve_app.batch.row import (
    HEADER_LINES,
    Cell,
    Cells,
    Original,
    Row,
    as_text,
    column_name,
    in_order,
    is_data,
    names_all,
    no_header,
    past_titles,
    repeated,
    table_rows,
)
from serve_app.batch.workbook import sheet_rows
from serve_app.text_files import open_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_MAX_CELL = 32 << 20  # the largest body that the service takes
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_rows(
    path: Path,
    columns: frozenset[str],
    encoding: str | None = None,
    sheet: str | None = None,
    read_cell: CellReader = read_cell,
) -> Iterator[Row]:
    """The rows that are not blank. `columns` are those that the job reads: a table's header names them."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PK\x03\x04":
        return sheet_rows(path, columns, sheet, read_cell)
    if magic == b"\xd0\xcf\x11\xe0":
        raise JobError(f"{path} is an old or a password-protected workbook: save it as a plain .xlsx")
    if sheet:
        raise JobError(f"{path} is not a workbook: leave out --sheet")
    if magic == b"PAR1" and path.suffix.lower() not in (".txt", ".csv", ".tsv"):
        return parquet_rows(path, columns)
    return _text_rows(path, columns, encoding)


def _text_rows(path: Path, columns: frozenset[str], encoding: str | None) -> Iterator[Row]:
    lines = _lines(path, encoding)
    head = list(islice(lines, HEADER_LINES))
    lines = chain(head, lines)
    first = next((line.strip() for line in head if is_data(line)), None)
    if first is None and len(head) < HEADER_LINES:
        return iter(())
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or not _json_row(0, first or "", columns).fault:
        if first and first.startswith("["):
            raise JobError(f"{path} is a JSON array: write one object a line, as `jq -c '.[]'` does")
        return (_json_row(number, line, columns) for number, line in enumerate(lines, 1) if is_data(line))
    is_table = suffix in (".csv", ".tsv") or columns != {"prompt"}
    # Spreadsheets also save tables as .txt, with tabs.
    header = _find_header(path, head, columns, _DELIMITERS if is_table else "\t")
    if header and (is_table or header[1] == "\t"):
        return table_rows(str(path), _records(path, lines, *header), columns, header[1])
    if is_table:
        raise no_header(str(path), (_split(line, each) for line in head for each in _DELIMITERS), columns)
    prompts = ((number, line.strip()) for number, line in enumerate(lines, 1) if is_data(line))
    return (
        Row(number, {"prompt": text}, None, Original(["prompt"], {0: Cell(text)})) for number, text in prompts
    )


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
    if twice := repeated(names, columns):
        return Row(number, fault=f"two keys are spelt like {twice!r}")
    original = Original(list(record), in_order(Cell(as_text(each), each) for each in record.values()))
    return Row(number, dict(zip(names, record.values(), strict=True)), None, original)


def _find_header(
    path: Path, head: list[str], columns: frozenset[str], delimiters: str
) -> tuple[int, str] | None:
    """The count of lines above the header, and the delimiter."""
    csv.field_size_limit(_MAX_CELL)
    found: list[tuple[int, str, list[str]]] = []
    for above, line in enumerate(head):
        splits = ((each, _split(line, each)) for each in (_NO_DELIMITER, *delimiters))
        found += islice(((above, each, cells) for each, cells in splits if names_all(cells, columns)), 1)
    if len(found) > 1 and found[0][1] == _NO_DELIMITER != found[1][1]:
        raise JobError(
            f"line {found[0][0] + 1} or line {found[1][0] + 1} could be the header of {path}: "
            "delete the first if it is a title, or else put the second in quotes"
        )
    return found[past_titles([cells for *_, cells in found])][:2] if found else None


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _records(path: Path, lines: Iterator[str], above: int, delimiter: str) -> Iterator[tuple[int, Cells]]:
    # Strict, or one stray quote would silently swallow the rows below it.
    table = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for texts in table:
            yield line, in_order(map(Cell, texts))
            line = above + table.line_num + 1
    except csv.Error:
        raise JobError(
            f"the quotes of the row at line {line} of {path} leave it unclear where the row ends: "
            'put the whole cell in quotes, and write each quote inside it as ""'
        ) from None
