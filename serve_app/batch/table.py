"""The table that goes back: the input's own columns, and beside them what the model answered."""

import csv
import hashlib
import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from serve_app.batch.cells import escaped
from serve_app.batch.errors import JobError
from serve_app.batch.output import Output, outcome
from serve_app.batch.recipe import Recipe
from serve_app.batch.row import Cell, Row, as_text, column_name
from serve_app.batch.source import Source, numbered_header

SUFFIXES = (".csv", ".xlsx")

# Excel's limits.
_MOST_ROWS = 1_048_576
_MOST_COLUMNS = 16_384
_LONGEST_CELL = 32_767
_MOST_DIGITS = 15

_EMPTY = Cell("")
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")


def check_table(path: Path, source: Source, others: Iterable[Path]) -> None:
    """Before any work. It may not be one of `others`."""
    if path.suffix.lower() not in SUFFIXES:
        raise JobError(f"--table {path} must end with {' or '.join(SUFFIXES)}")
    if any(
        path.resolve() == each.resolve() or (path.exists() and each.exists() and path.samefile(each))
        for each in others
    ):
        raise JobError(f"--table {path} would replace the input or -o: give it a name of its own")
    if not path.resolve().parent.is_dir():
        raise JobError(f"there is no folder {path.parent} for --table")
    if path.suffix.lower() == ".xlsx" and source.count >= _MOST_ROWS:
        raise JobError(
            f"a sheet holds {_MOST_ROWS - 1:,} rows, not {source.count:,}: give --table a .csv name"
        )
    if path.suffix.lower() == ".xlsx" and len(source.header) >= _MOST_COLUMNS - 1:
        raise JobError("the input fills a sheet's last columns: clear those, or give --table a .csv name")


def check_replaceable(path: Path, own_tables: Collection[str]) -> None:
    """Only a table that this job wrote, and that nobody has changed since, is replaced unasked."""
    if path.exists() and _file_digest(path) not in own_tables:
        cause = "has been changed since this job wrote it" if own_tables else "is not a table of this job's"
        raise JobError(f"{path} {cause}: give --table another name, or add --overwrite to replace it")


def write_table(path: Path, source: Source, recipe: Recipe, output: Output, overwrite: bool) -> None:
    fields = _fields(recipe)
    own = [name for name, _ in source.header]
    taken = Counter(map(column_name, own))
    header = list(map(Cell, own))
    for name in (*fields, "error"):
        header.append(Cell(f"{name} ({taken[column_name(name)] + 1})" if taken[column_name(name)] else name))
        taken[column_name(name)] += 1
    rows = (
        _own_cells(row, source) + [Cell(as_text(each), each) for each in _answer(record, recipe, fields)]
        for (_, row), record in zip(source.rows(), output.records(), strict=True)
    )
    draft = path.with_name(f".{path.name}.partial")
    try:
        if path.suffix.lower() == ".csv":
            _write_csv(draft, header, rows, ";" if source.delimiter == ";" else ",")
        else:
            _write_workbook(draft, header, rows)
        if not overwrite:
            check_replaceable(path, output.state.tables)  # again, since the job may have taken days
        if path.exists():
            shutil.copymode(path, draft)
        output.note_table(_file_digest(draft))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fields(recipe: Recipe) -> list[str]:
    if recipe.choices:
        return ["choice", "probability", *(f"p({each})" for each in recipe.choices)]
    return list(_properties(recipe)) or ["reply"]


def _properties(recipe: Recipe) -> dict[str, Any]:
    return (recipe.schema or {}).get("properties") or {}


def _own_cells(row: Row, source: Source) -> list[Cell]:
    columns = list(numbered_header(row.original))
    by_column = {columns[index]: cell for index, cell in row.original.cells.items()}
    return [by_column.get(column, _EMPTY) for column in source.header]


def _answer(record: dict[str, Any], recipe: Recipe, fields: list[str]) -> list[Any]:
    """A value for each field, and then the error."""
    nothing = [None] * len(fields)
    if record["error"]:
        return [*nothing, record["error"]["message"]]
    body = record["response"]["body"]
    if answers := body.get("answers"):
        chances = [round(each["probability"], 4) for each in answers[0]["probabilities"]]
        return [answers[0]["choice"], max(chances), *chances, None]
    first = (body.get("choices") or body.get("data") or [body])[0]
    reply = first["message"]["content"] if "message" in first else first.get("text", first.get("embedding"))
    fault = "cut off: --retry with a larger --max-tokens" if outcome(record) == "cut off" else None
    if recipe.schema is None:
        return [reply, fault]
    with suppress(ValueError, TypeError, AttributeError):
        value = json.loads(reply)
        return [*(map(value.get, fields) if _properties(recipe) else [value]), fault]
    return [*nothing, f"{fault or 'it does not follow --schema'}. The reply: {reply}"]


def _write_csv(path: Path, header: list[Cell], rows: Iterator[list[Cell]], delimiter: str) -> None:
    """Excel needs the byte-order mark to see UTF-8, and an apostrophe to leave a formula as text."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(cell.text for cell in header)
        for row in rows:
            writer.writerow(map(_csv_text, row))


def _csv_text(cell: Cell) -> str:
    is_like_formula = isinstance(cell.value, str) and _FORMULA.match(cell.text)
    return f"'{cell.text}" if is_like_formula else cell.text


def _write_workbook(path: Path, header: list[Cell], rows: Iterator[Sequence[Cell]]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    for number in range(1, len(header) + 1):
        sheet.column_dimensions[get_column_letter(number)].width = 22  # or dates would show as ###

    def written(cell: Cell) -> Any:
        if _is_typed(cell.value):
            result = WriteOnlyCell(sheet, cell.value)
            result.number_format = result.number_format if cell.format == "General" else cell.format
            return result
        text = escaped(cell.text)
        result = WriteOnlyCell(
            sheet, text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 12] + " (cut short)"
        )
        result.data_type = "s"  # never a formula
        return result if text else None

    titles = [written(cell) or WriteOnlyCell(sheet) for cell in header]
    for title in titles:
        title.font = Font(bold=True)
    sheet.append(titles)
    for row in rows:
        sheet.append(list(map(written, row)))
    book.save(path)


def _is_typed(value: Any) -> bool:
    """Whether a workbook can hold it as it is."""
    if isinstance(value, int):
        return abs(value) < 10**_MOST_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, date | time | timedelta) and not getattr(value, "tzinfo", None)
