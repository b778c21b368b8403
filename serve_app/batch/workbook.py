"""The rows of one sheet of an .xlsx workbook."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from serve_app.batch.cells import CellReader
from serve_app.batch.errors import JobError
from serve_app.batch.row import HEADER_LINES, Cell, Row, names_all, no_header, past_titles, table_rows


def sheet_rows(
    path: Path, columns: frozenset[str], wanted: str | None, read_cell: CellReader
) -> Iterator[Row]:
    def cells_of(row: Iterable[Any]) -> list[Cell]:
        return [Cell("") if stored.value is None else read_cell(stored) for stored in row]

    try:
        with _opened(path, formulas=False) as values, _opened(path, formulas=True) as formulas:
            heads = {
                sheet.title: [
                    [cell.text for cell in cells_of(row)] for row in islice(_rows(sheet), HEADER_LINES)
                ]
                for sheet in _candidates(path, values.worksheets, wanted)
            }
            name, above = _find_table(path, heads, columns)
            records = enumerate(map(cells_of, _computed_rows(path, values[name], formulas[name])), 1)
            yield from table_rows(f"{path} ({name})", islice(records, above, None), columns)
    except (JobError, MemoryError):
        raise
    except Exception as error:  # it lets through those of its zip and XML libraries
        raise JobError(f"{path} cannot be read as a workbook ({error}): save it as .xlsx or CSV") from None


@contextmanager
def _opened(path: Path, formulas: bool) -> Iterator[Any]:
    """openpyxl gives either the formulas, or the values that were last computed."""
    import openpyxl  # which would add a fifth of a second to every command

    warnings.filterwarnings("ignore", module="openpyxl")  # of features that it would lose on saving
    with (
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=not formulas)) as book,
    ):
        # Its own conversion misses East Asian dates, and makes "#VALUE!" of a number that no date has.
        book._date_formats = set()
        yield book


def _candidates(path: Path, sheets: list[Any], wanted: str | None) -> list[Any]:
    if wanted:
        chosen = [each for each in sheets if each.title.strip().casefold() == wanted.strip().casefold()]
    else:
        chosen = [each for each in sheets if each.sheet_state == "visible"]
    if not chosen:
        raise JobError(
            f"{path} has no sheet {wanted!r}. It has {', '.join(repr(each.title) for each in sheets)}"
        )
    return chosen


def _find_table(path: Path, heads: dict[str, list[list[str]]], columns: frozenset[str]) -> tuple[str, int]:
    """From the first rows of each sheet: the table's sheet, and the count of rows above its header."""
    found = {
        name: rows
        for name, head in heads.items()
        if (rows := [n for n, row in enumerate(head) if names_all(row, columns)])
    }
    if not found:
        raise no_header(str(path), (row for head in heads.values() for row in head), columns)
    if len(found) > 1:
        raise JobError(
            f"{path} has those columns on the sheets {', '.join(map(repr, found))}: choose with --sheet"
        )
    ((name, rows),) = found.items()
    return name, rows[past_titles([heads[name][row] for row in rows])]


def _computed_rows(path: Path, values: Any, formulas: Any) -> Iterator[Any]:
    """Formulas are read only as far as a cell that is stored and yet empty, which most sheets never have."""
    unread = _rows(formulas)
    seen = 0
    written = ()
    for number, row in enumerate(_rows(values), 1):
        for index, cell in enumerate(row):
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate"):
                written = next(islice(unread, number - seen - 1, None)) if seen < number else written
                seen = number
                if written[index].data_type == "f":
                    raise JobError(
                        f"the formula in {cell.coordinate} of {path} has never been computed: "
                        "open the workbook in a spreadsheet program, and save it"
                    )
        yield row


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write too small a size, which would drop rows
    return iter(sheet.rows)
