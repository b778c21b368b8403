"""The rows of one sheet of an .xlsx workbook."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from serve_app.batch.errors import JobError
from serve_app.batch.number_formats import displayed
from serve_app.batch.row import HEADER_LINES, Cell, Row, names_all, no_header, past_titles, table_rows

Records = Iterator[tuple[int, list[Cell]]]


def sheet_rows(path: Path, columns: frozenset[str], wanted: str | None) -> Iterator[Row]:
    import openpyxl  # which would add a fifth of a second to every command

    warnings.filterwarnings("ignore", module="openpyxl")  # of features that it would lose on saving
    try:
        with ExitStack() as stack:
            # It gives either the values that were last computed, or the formulas.
            values, formulas = (
                stack.enter_context(
                    closing(
                        openpyxl.load_workbook(
                            stack.enter_context(path.open("rb")), read_only=True, data_only=each
                        )
                    )
                )
                for each in (True, False)
            )
            name, above = _find_table(path, values.worksheets, columns, wanted)
            records = _records(path, values[name], formulas[name])
            yield from table_rows(f"{path} ({name})", islice(records, above, None), columns)
    except (JobError, MemoryError):
        raise
    except Exception as error:  # it lets through those of its zip and XML libraries
        raise JobError(f"{path} cannot be read as a workbook ({error}): save it as .xlsx or CSV") from None


def _find_table(
    path: Path, sheets: list[Any], columns: frozenset[str], wanted: str | None
) -> tuple[str, int]:
    """The sheet's name, and the count of rows above its header."""
    chosen = [
        each
        for each in sheets
        if (
            each.title.strip().casefold() == wanted.strip().casefold()
            if wanted
            else each.sheet_state == "visible"
        )
    ]
    if not chosen:
        raise JobError(
            f"{path} has no sheet {wanted!r}. It has {', '.join(repr(each.title) for each in sheets)}"
        )
    heads = {
        each.title: [[_cell(cell).text for cell in row] for row in islice(_rows(each), HEADER_LINES)]
        for each in chosen
    }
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


def _records(path: Path, values: Any, formulas: Any) -> Records:
    """Formulas are read only as far as a cell that is stored and yet empty, which most sheets never have."""
    unread, seen, written = _rows(formulas), 0, ()
    for number, row in enumerate(_rows(values), 1):
        for index, cell in enumerate(row):
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate"):
                written, seen = (
                    next(islice(unread, number - seen - 1, None)) if seen < number else written,
                    number,
                )
                if written[index].data_type == "f":
                    raise JobError(
                        f"the formula in {cell.coordinate} of {path} has never been computed: "
                        "open the workbook in a spreadsheet program, and save it"
                    )
        yield number, list(map(_cell, row))


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write too small a size, which would drop rows
    return iter(sheet.rows)


def _cell(cell: Any) -> Cell:
    return (
        Cell("")
        if cell.value is None
        else Cell(displayed(cell.value, cell.number_format), cell.value, cell.number_format)
    )
