"""What a workbook stores in a cell, and what that stands for."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time
from typing import Any

from serve_app.batch.number_formats import displayed, is_date, is_duration, plain
from serve_app.batch.row import Cell

CellReader = Callable[[Any], Cell]  # of one of openpyxl's cells that is not empty

# East Asian and Thai dates and times. A workbook has only their ids, whose meanings differ by country.
_REGIONAL_DATE_FORMATS = frozenset((*range(27, 37), *range(50, 59), *range(71, 82)))

# A workbook spells a character that XML cannot hold as _xHHHH_. openpyxl undoes only the escape of a
# literal "_x", and only in some cells. So other codes are left alone, or "scan_x1024_" would be garbled.
_ESCAPED = re.compile("_x(00[01][0-9A-F]|005F)_|_x(D[89AB][0-9A-F]{2})__x(D[C-F][0-9A-F]{2})_", re.IGNORECASE)
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read_cell(stored: Any) -> Cell:
    value = stored.value
    format = stored.number_format
    if isinstance(value, str):
        value = _unescaped(value).replace("\r\n", "\n").replace("\r", "\n")  # as in a file of text
    elif stored.data_type == "n" and stored.style_array.numFmtId in _REGIONAL_DATE_FORMATS:
        value = _as_date(stored)
        if isinstance(value, datetime) and value.time() == time():
            value = value.date()
        return Cell(plain(value), value)
    elif stored.data_type == "n" and is_date(format):
        value = _as_date(stored)
    return Cell(displayed(value, format), value, format)


def escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: bytes.fromhex("".join(match.groups(""))).decode("utf-16-be"), text)


def _as_date(stored: Any) -> Any:
    """A number that no date has, such as 20260304, stays a number."""
    from openpyxl.utils.datetime import from_excel

    counts_time = is_duration(stored.number_format)
    if counts_time or stored.value >= 0:
        with suppress(OverflowError, ValueError):
            return from_excel(stored.value, stored.parent.parent.epoch, counts_time)
    return stored.value
