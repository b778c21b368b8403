"""A workbook's value as its cell's format shows it, in English.

A format is applied only if every part of it is understood. Otherwise the value is given plain, and whole.
No library does that: ssf, IronCalc and Formualizer all show `General" kg"` without its unit, in silence.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import Any, NamedTuple

_TOKEN = re.compile(
    r"""
    "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^]-]*)[^]]*\]
    | (?P<code> \[(?:h+|m+|s+|[<>=][^]]*)\] | General | AM/PM | (?<=[s\]])\.0{1,3}
              | y+ | m+ | d+ | h+ | s+ | g+ | a+ | [a-z0#?.,%/@] )
    | [_*]. | \[[^]]*\]  # padding and colours
    | (?P<sign>.)
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE | re.ASCII,
)
_RESPELT = {
    # These look different in each country, so they are given in the one form that nobody misreads.
    "mm-dd-yy": "yyyy-mm-dd",
    "m/d/yy h:mm": "yyyy-mm-dd hh:mm",
    "mmss.0": "mm:ss.0",  # openpyxl's table of built-in formats has lost the colon
}
_DATE_CODE = re.compile(r"[ymdhs]+|\[[hms]+\]|gg+|aaa+")  # the last two are an era and a weekday
_DATE_NAMES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_DIGITS = ("0", "#", "?")
_NUMBER_CODE = re.compile(r"(?P<whole>[0#?]+(,[0#?]+)*)?(\.(?P<decimals>[0#?]+))?(?P<percent>%)?")


class _NotUnderstoodError(Exception):
    pass


class _Token(NamedTuple):
    code: str = ""  # in lower case
    text: str = ""  # which is shown as it is


def displayed(value: Any, format: str) -> str:
    """A value that its format would hide is given too."""
    with suppress(_NotUnderstoodError, OverflowError):
        if (text := _formatted(value, _sections(format))) not in ("", "."):
            return text
    return plain(value)


def plain(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{_decimal(value):f}"  # never 1.23E+11, which would lose a long number
    if isinstance(value, timedelta):
        return displayed(value, "[h]:mm:ss.000" if value.microseconds else "[h]:mm:ss")
    if isinstance(value, datetime | time) and value.microsecond:
        return str(value).rstrip("0")
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)


@lru_cache(1024)
def is_date(format: str) -> bool:
    """Or a time, or a duration."""
    return any(_DATE_CODE.fullmatch(token.code) for token in _sections(format)[0])


def is_duration(format: str) -> bool:
    return any(token.code[:2] in ("[h", "[m", "[s") for token in _sections(format)[0])


@lru_cache(1024)
def _sections(format: str) -> list[list[_Token]]:
    """For positive numbers, negative ones, zero and text."""
    sections: list[list[_Token]] = [[]]
    for match in _TOKEN.finditer(_RESPELT.get(format, format)):
        if match["sign"] == ";":
            sections.append([])
        elif match["code"]:
            sections[-1].append(_Token(code=match["code"].lower()))
        elif match.lastgroup:
            sections[-1].append(_Token(text=match[match.lastgroup]))
    return sections


def _formatted(value: Any, sections: list[list[_Token]]) -> str:
    if isinstance(value, str) and _codes(sections[-1]) == ["@"]:
        return "".join(value if token.code else token.text for token in sections[-1])
    has_conditions = any(code[:2] in ("[<", "[>", "[=") for each in sections for code in _codes(each))
    if isinstance(value, bool | str) or has_conditions:
        raise _NotUnderstoodError
    if isinstance(value, int | float):
        return _number(_decimal(value), sections).strip()
    return _moment(value, sections[0]).strip()


def _codes(tokens: Sequence[_Token]) -> list[str]:
    return [token.code for token in tokens if token.code]


def _decimal(value: float) -> Decimal:
    """Excel keeps 15 digits, so 0.1 + 0.2 is 0.3."""
    return Decimal(value if isinstance(value, int) else f"{value:.15g}")


def _number(value: Decimal, sections: list[list[_Token]]) -> str:
    for_numbers = [each for each in sections[:3] if "@" not in _codes(each)]
    if not for_numbers:
        raise _NotUnderstoodError
    if value < 0 and len(for_numbers) > 1:
        # This section has a sign of its own, such as brackets, unless it differs only by a colour.
        positive, negative = (
            Counter("".join(each.text.strip() for each in part)) for part in for_numbers[:2]
        )
        tokens = for_numbers[1]
        sign = "" if negative - positive else "-"
    elif value == 0 and len(for_numbers) > 2:
        tokens = for_numbers[2]
        sign = ""
    else:
        tokens = for_numbers[0]
        sign = "-" if value < 0 else ""
    if _codes(tokens) == ["general"]:
        return sign + "".join(f"{abs(value):f}" if token.code else token.text for token in tokens)
    text = _digits(abs(value), tokens)
    return sign + text if re.search("[1-9]", text) else text


def _digits(value: Decimal, tokens: list[_Token]) -> str:
    if not (code := _NUMBER_CODE.fullmatch("".join(_codes(tokens)))):
        raise _NotUnderstoodError
    whole = code["whole"] or ""
    decimals = code["decimals"] or ""
    scaled = value * 100 if code["percent"] else value
    rounded = scaled.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    before, _, after = f"{rounded:f}".partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    if "," in whole:
        before = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", before)

    pieces = [token.code if token.code in (".", "%") else token.text for token in tokens]
    places = [index for index, token in enumerate(tokens) if token.code in _DIGITS]
    whole_places = places[: len(places) - len(decimals)]
    decimal_places = places[len(places) - len(decimals) :]
    for index, digit in zip(decimal_places, after, strict=False):
        pieces[index] = digit
    # From the right, around any text between them, as in a phone number. The first takes all that are left.
    for index in reversed(whole_places[1:]):
        before, pieces[index] = before[:-1], before[-1:]
    if whole_places:
        pieces[whole_places[0]] = before
    elif decimals:
        pieces[tokens.index(_Token("."))] = before + "."
    return "".join(pieces)


def _moment(value: date | time | timedelta, tokens: list[_Token]) -> str:
    """Its seconds are rounded to the digits that are shown."""
    codes = _codes(tokens)
    decimals = max((len(code) - 1 for code in codes if code.startswith(".0")), default=0)
    day, since_midnight = _split(value)
    ticks = int(abs(since_midnight) / timedelta(seconds=10**-decimals) + 0.5)
    seconds, fraction = divmod(ticks, 10**decimals)
    if day:
        day += timedelta(seconds=seconds)

    pieces = ["-" if since_midnight < timedelta() else ""]
    for index, (code, text) in enumerate(tokens):
        if code in ("", ".", ",", "/"):
            pieces.append(code or text)
        elif code.startswith(".0"):
            pieces.append(f".{fraction:0{decimals}}")
        elif code == "am/pm":
            pieces.append("PM" if seconds // 3600 % 24 >= 12 else "AM")
        elif code.startswith("["):
            pieces.append(f"{seconds // _SECONDS_IN[code[1]]:0{len(code) - 2}}")
        elif code in ("h", "hh"):
            hour = seconds // 3600 % 24
            pieces.append(f"{(hour + 11) % 12 + 1 if 'am/pm' in codes else hour:0{len(code)}}")
        elif code in ("s", "ss") or (code in ("m", "mm") and _is_minutes(tokens, index)):
            pieces.append(f"{seconds // _SECONDS_IN[code[0]] % 60:0{len(code)}}")
        elif day and code in ("d", "dd", "m", "mm"):
            pieces.append(f"{day.day if code[0] == 'd' else day.month:0{len(code)}}")
        elif day and code in _DATE_NAMES:
            pieces.append(day.strftime(_DATE_NAMES[code]))
        else:
            raise _NotUnderstoodError
    return "".join(pieces)


def _split(value: date | time | timedelta) -> tuple[date | None, timedelta]:
    if isinstance(value, timedelta):
        return None, value
    if isinstance(value, time):
        return None, datetime.combine(date.min, value) - datetime.min
    if isinstance(value, datetime):
        return value.date(), value - datetime.combine(value, time())
    return value, timedelta()


def _is_minutes(tokens: list[_Token], index: int) -> bool:
    """An "m" is a month, unless it follows hours or comes before seconds."""
    before, after = (
        [code.strip("[")[0] for code in _codes(part) if _DATE_CODE.fullmatch(code)]
        for part in (tokens[:index], tokens[index + 1 :])
    )
    return before[-1:] == ["h"] or after[:1] == ["s"]
