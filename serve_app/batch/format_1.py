"""A workbook's cell as jobs of format 1 read it, faults and all.

Such a job knows its input only by a digest of these texts, so it can go on only if they never change.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from serve_app.batch.row import Cell

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^]]*\]|AM/PM|General|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
# These look different in each country, so they are given in the one form that nobody misreads.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DIGITS = "0#?"


def read_cell(stored: Any) -> Cell:
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format
    from openpyxl.utils.datetime import from_excel

    value = stored.value
    format = stored.number_format
    if stored.data_type == "n" and is_date_format(format):
        try:
            value = from_excel(value, stored.parent.parent.epoch, is_timedelta_format(format))
        except (OverflowError, ValueError):
            value = "#VALUE!"
    return Cell(_displayed(value, format), value, format)


def _displayed(value: Any, format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(_LOCAL_DATES.get(format, format)):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if isinstance(value, int | float):
        return _number(Decimal(value if isinstance(value, int) else f"{value:.15g}"), sections)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value < timedelta() else ""
        text = f"{sign}{minutes // 60}:{minutes % 60:02}"
        return f"{text}:{seconds:02}" if "s" in format else text
    if isinstance(value, time):
        return _moment(datetime.combine(date.min, value), sections[0])
    return _moment(value, sections[0]) if isinstance(value, datetime) and format != "General" else str(value)


def _literal(token: str) -> str:
    if token.startswith("["):  # a colour, or a currency and its country
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if token[0] in "_*":
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]


def _moment(value: datetime, tokens: list[str]) -> str:
    codes = [token.lower() for token in tokens]
    text = ""
    hour = (value.hour + 11) % 12 + 1 if "am/pm" in codes else value.hour
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        before, after = (
            [each[0] for each in part if each[0] in "ymdhs"] for part in (codes[:index], codes[index + 1 :])
        )
        is_minute = before[-1:] == ["h"] or after[:1] == ["s"]
        numbers = {
            "d": value.day,
            "m": value.minute if is_minute else value.month,
            "h": hour,
            "s": value.second,
        }
        names = {
            "yy": "%y",
            "yyyy": "%Y",
            "mmm": "%b",
            "mmmm": "%B",
            "ddd": "%a",
            "dddd": "%A",
            "am/pm": "%p",
        }
        if code in names:
            text += value.strftime(names[code])
        else:
            text += f"{numbers[code[0]]:0{len(code)}}" if code[0] in numbers else _literal(token)
    return text.strip()


def _number(value: Decimal, sections: list[list[str]]) -> str:
    """The sections are for positive numbers, negative ones and zero."""
    section = 1 if value < 0 and sections[1:] else 0
    tokens = sections[section]
    sign = "-" if value < 0 and not section else ""
    code = "".join(
        token for token in tokens if token in f"{_DIGITS}.,%/Ee" or token[:2] in ("[<", "[>", "[=")
    )
    if not re.fullmatch(r"[0#?]+(,[0#?]+)*(\.[0#?]+)?%?|\.[0#?]+%?", code):
        return f"{value:f}"  # General too, which would show a long number as 1.23E+11 and so lose it
    whole, _, decimals = code.removesuffix("%").partition(".")
    scaled = abs(value) * (100 if "%" in code else 1)
    rounded = scaled.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    digits, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    digits = digits.lstrip("0").zfill(whole.count("0"))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")

    places = [index for index, token in enumerate(tokens) if token in _DIGITS][: len(whole.replace(",", ""))]
    replaced = dict.fromkeys(f"{_DIGITS},", "") | {".": f".{fraction}"}
    pieces = [replaced[token] if token in replaced else _literal(token) for token in tokens]
    for index in reversed(places):  # from the right, around any text between them, as in a phone number
        digits, pieces[index] = ("", digits) if index == places[0] else (digits[:-1], digits[-1:])
    text = digits + "".join(pieces)
    return (sign + text if rounded else text).strip()
