"""One row of the input, whatever file it came from, and how a table's rows are told from its header."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from serve_app.batch.errors import JobError

ID_COLUMNS = ("custom_id", "id")
HEADER_LINES = 50  # how far down a table's header may be

_FENCE = re.compile(r"```\w*")  # around data that was pasted from Markdown


class Cell(NamedTuple):
    text: str  # as its owner sees it
    value: Any = None  # this and the format where the file has types
    format: str = "General"


Cells = Mapping[int, Cell]  # by their places, from 0. A sheet has gaps, of up to 16,383 cells in a row


class Original(NamedTuple):
    """A row as it was given, for the table that goes back."""

    header: Sequence[str] = ()
    cells: Cells = MappingProxyType({})
    delimiter: str = ","

    @property
    def width(self) -> int:
        return max(len(self.header), _width(self.cells))


@dataclass(frozen=True)
class Row:
    line: int  # where it starts in the file
    cells: dict[str, Any] = field(default_factory=dict)  # by `column_name`
    fault: str | None = None
    original: Original = field(default=Original(), compare=False)
    path: Path | None = None  # of the file that it stands for, in a folder


def in_order(cells: Iterable[Cell]) -> Cells:
    return dict(enumerate(cells))


def _width(cells: Cells) -> int:
    return max(cells, default=-1) + 1


def column_name(spelling: str) -> str:
    return re.sub(r"[\s_-]+", "_", spelling.strip().casefold())


def is_data(text: str) -> bool:
    return bool(text.strip()) and not _FENCE.fullmatch(text.strip())


def repeated(names: list[str], columns: frozenset[str]) -> str | None:
    return next((name for name in (*sorted(columns), *ID_COLUMNS) if names.count(name) > 1), None)


def filled(texts: Iterable[str]) -> list[str]:
    return [text.strip() for text in texts if text.strip()]


def names_all(texts: Iterable[str], columns: frozenset[str]) -> bool:
    return columns <= set(map(column_name, texts))


def past_titles(candidates: Sequence[Sequence[str]]) -> int:
    """Of the rows that name the job's columns, the header. A title has fewer cells than the one below it."""
    widths = [len(filled(each)) for each in candidates]
    return next(index for index, width in enumerate(widths) if widths[index + 1 : index + 2] <= [width])


def no_header(place: str, head: Iterable[Sequence[str]], columns: frozenset[str]) -> JobError:
    likeliest = max(map(filled, head), key=len, default=[])
    lacking = sorted(columns - set(map(column_name, likeliest)))
    found = ", ".join(repr(name[:40]) for name in likeliest[:40]) or "none"
    return JobError(
        f"{place} has no header with the column {lacking[0]!r} in its first {HEADER_LINES} lines. "
        f"Its columns seem to be {found}: name those in --template, or add a header"
    )


def table_rows(
    place: str,
    records: Iterator[tuple[int, Cells]],
    columns: frozenset[str],
    delimiter: str | None = None,
) -> Iterator[Row]:
    """From the header on, each with its line. A file of text has a `delimiter`."""
    line, first = next(records)
    header = [first[index].text if index in first else "" for index in range(_width(first))]
    names = list(map(column_name, header))
    if twice := repeated(names, columns):
        raise JobError(f"line {line} of {place} has two columns called {twice!r}: rename one")
    width = max(index for index, name in enumerate(names, 1) if name)
    places = {name: index for index, name in enumerate(names)}
    if delimiter is None:  # a sheet may store thousands of cells that only have a colour
        header, names = header[:width], names[:width]
    named = {index: name for index, name in enumerate(names) if name}
    for line, cells in records:
        texts = {index: text for index, cell in cells.items() if (text := cell.text.strip())}
        count = _width(cells)
        is_header = count == len(names) and named == {index: column_name(texts[index]) for index in texts}
        if is_header or not is_data("".join(texts.values())):  # joined files repeat the header
            continue
        fault = None
        if delimiter is None:
            by_name = {name: texts.get(index, "") for name, index in places.items()}
        else:
            by_name = {name: texts.get(index, "") for index, name in enumerate(names[:count])}
            if max(texts) >= width and count > len(names):
                fault = f"{count} cells under {len(names)} columns: quote text with {delimiter!r} in it"
        yield Row(line, by_name, fault, Original(header, cells, delimiter or ","))


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
