"""The rows of a Parquet file."""

from collections.abc import Iterator
from datetime import datetime, time
from itertools import chain
from pathlib import Path
from typing import Any

from serve_app.batch.errors import JobError
from serve_app.batch.row import Cell, Row, as_text, names_all, no_header, table_rows


def parquet_rows(path: Path, columns: frozenset[str]) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise JobError("reading Parquet needs an extra: pip install 'gemma-serve[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
            if not names_all(header := file.schema_arrow.names, columns):
                raise no_header(str(path), [header], columns)
            batches = ([each.to_pylist() for each in batch.columns] for batch in file.iter_batches(1024))
            records = chain([header], (record for batch in batches for record in zip(*batch, strict=True)))
            yield from table_rows(str(path), enumerate(list(map(_cell, each)) for each in records), columns)
    except (pyarrow.ArrowException, ValueError) as error:
        raise JobError(f"{path} cannot be read as Parquet: {error}") from None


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
