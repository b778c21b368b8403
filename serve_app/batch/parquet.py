"""The rows of a Parquet file."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from itertools import chain
from pathlib import Path
from typing import Any

from serve_app.batch.errors import JobError
from serve_app.batch.row import Cell, Row, as_text, in_order, names_all, no_header, table_rows

_NOT_IN_PYTHON = (ValueError, OverflowError, LookupError)


def parquet_rows(path: Path, columns: frozenset[str]) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise JobError("reading Parquet needs an extra: pip install 'gemma-serve[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
            if not names_all(header := file.schema_arrow.names, columns):
                raise no_header(str(path), [header], columns)
            batches = (map(_values, batch.columns) for batch in file.iter_batches(1024))
            records = chain([header], (record for batch in batches for record in zip(*batch, strict=True)))
            cells = (in_order(map(_cell, record)) for record in records)
            yield from table_rows(str(path), enumerate(cells), columns)
    except (pyarrow.ArrowException, ValueError) as error:
        raise JobError(f"{path} cannot be read as Parquet: {error}") from None


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except _NOT_IN_PYTHON:
        return list(map(_value, column))


def _value(scalar: Any) -> Any:
    """One that Python cannot hold, such as a time in nanoseconds or after the year 9999, becomes its text."""
    import pyarrow

    with suppress(*_NOT_IN_PYTHON):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(field) for name, field in scalar.items()}
    if isinstance(scalar, pyarrow.ListScalar):
        return _values(scalar.values)
    if isinstance(scalar, pyarrow.DurationScalar):
        return f"{scalar.value} {scalar.type.unit}"
    if isinstance(scalar, pyarrow.TimestampScalar) and scalar.type.tz:  # which may be unknown here
        scalar = scalar.cast(pyarrow.timestamp(scalar.type.unit, "UTC"))
    return scalar.cast(pyarrow.string()).as_py()


def _cell(value: Any) -> Cell:
    if value is None or value != value:  # pandas writes a missing number as NaN
        return Cell("")
    if isinstance(value, bytes):
        return Cell(value.decode(errors="replace"))
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # and then all as floats
        value = int(value)
    if isinstance(value, datetime) and not value.tzinfo and value.time() == time():
        value = value.date()
    return Cell(as_text(value) if isinstance(value, list | dict | bool) else str(value), value)
