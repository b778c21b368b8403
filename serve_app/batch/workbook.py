"""The rows of one sheet of an .xlsx workbook."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from serve_app.batch.cells import CellReader
from serve_app.batch.errors import JobError
from serve_app.batch.row import HEADER_LINES, Cell, Cells, Row, names_all, no_header, past_titles, table_rows

_StoredRow = dict[int, Any]  # openpyxl's cells, by their columns, from 1


def sheet_rows(
    path: Path, columns: frozenset[str], wanted: str | None, read_cell: CellReader
) -> Iterator[Row]:
    def cells_of(row: _StoredRow) -> Cells:
        """Those that hold something."""
        return {column - 1: read_cell(row[column]) for column in sorted(row) if row[column].value is not None}

    def head_of(sheet: Any) -> dict[int, list[str]]:
        rows = takewhile(lambda numbered: numbered[0] <= HEADER_LINES, _rows(sheet))
        return {number: [cell.text for cell in cells_of(row).values()] for number, row in rows}

    try:
        with _opened(path, formulas=False) as values, _opened(path, formulas=True) as formulas:
            heads = {sheet.title: head_of(sheet) for sheet in _candidates(path, values.worksheets, wanted)}
            name, header_line = _find_table(path, heads, columns)
            rows = _computed_rows(path, values[name], formulas[name])
            stored = next(row for number, row in rows if number == header_line)
            header = {max(stored) - 1: Cell(""), **cells_of(stored)}  # unnamed columns enter a job's digest
            records = chain([(header_line, header)], ((number, cells_of(row)) for number, row in rows))
            yield from table_rows(f"{path} ({name})", records, columns)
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


def _find_table(
    path: Path, heads: dict[str, dict[int, list[str]]], columns: frozenset[str]
) -> tuple[str, int]:
    """From the first rows of each sheet, by their numbers: the table's sheet, and the row of its header."""
    found = {
        name: rows
        for name, head in heads.items()
        if (rows := [number for number, row in head.items() if names_all(row, columns)])
    }
    if not found:
        raise no_header(str(path), (row for head in heads.values() for row in head.values()), columns)
    if len(found) > 1:
        raise JobError(
            f"{path} has those columns on the sheets {', '.join(map(repr, found))}: choose with --sheet"
        )
    ((name, rows),) = found.items()
    return name, rows[past_titles([heads[name][row] for row in rows])]


def _computed_rows(path: Path, values: Any, formulas: Any) -> Iterator[tuple[int, _StoredRow]]:
    """Formulas are read only as far as a cell that is stored and yet empty, which most sheets never have."""
    unread = _rows(formulas)
    for number, row in _rows(values):
        if empty := [column for column, cell in row.items() if cell.value is None and cell.data_type == "n"]:
            written = next(cells for its_number, cells in unread if its_number == number)
            for cell in (written[column] for column in empty if written[column].data_type == "f"):
                raise JobError(
                    f"the formula in {cell.coordinate} of {path} has never been computed: "
                    "open the workbook in a spreadsheet program, and save it"
                )
        yield number, row


def _rows(sheet: Any) -> Iterator[tuple[int, _StoredRow]]:
    """Only what is stored. openpyxl's own rows fill every gap, even up to a coloured cell in column XFD."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book = sheet.parent
    with sheet._get_source() as source:
        # It is told of no formats of dates. Its own conversion misses East Asian ones, and makes "#VALUE!"
        # of a number that no date has.
        parser = WorkSheetParser(source, sheet._shared_strings, data_only=book.data_only, epoch=book.epoch)
        for number, cells in parser.parse():
            yield number, {cell["column"]: ReadOnlyCell(sheet, **cell) for cell in cells}
