"""A workbook's cells, as their owner sees them. `AS_SHOWN` is what LibreOffice shows."""

import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

from serve_app.batch.rows import read_rows

DAY = 46085 + (15 * 3600 + 6 * 60 + 7) / 86400  # 4 March 2026, 15:06:07
SECOND = 1 / 86400

AS_SHOWN = [
    (0.1 + 0.2, "General", "0.3"),
    (True, "General", "TRUE"),
    (12.5, 'General" kg"', "12.5 kg"),
    (-12.5, '"about "General', "-about 12.5"),
    (42, "00000", "00042"),
    (42, "@", "42"),
    ("7a", '"ID-"@', "ID-7a"),
    (1234567.125, "#,##0.00", "1,234,567.13"),
    (1.005, "0.00", "1.01"),
    (-0.256, "0.0%", "-25.6%"),
    (0.5, "#.##", ".5"),
    (12.5, ".00", "12.50"),
    (3, '0.0" m/s"', "3.0 m/s"),
    (-3.5, "[$€-407] #,##0.00;[Red]\\(0.0\\)", "(3.5)"),
    (5, '_("$"* #,##0.00_)', "$5.00"),
    (0, '"yes";"yes";"no"', "no"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (12345678901, "000\\.000\\.000\\-00", "123.456.789-01"),
    (DAY, "dd/mm/yyyy hh:mm", "04/03/2026 15:06"),
    (DAY, "[$-409]dddd\\, mmmm d\\, yy;@", "Wednesday, March 4, 26"),
    (DAY, "d. mmm yyyy", "4. Mar 2026"),
    (DAY, 'yyyy"年"m"月"d"日"', "2026年3月4日"),
    (300 * SECOND, "h:mm AM/PM", "12:05 AM"),
    (1.25 + 9 * SECOND, "[h]:mm:ss", "30:00:09"),
    (1.25, "[hh]:mm", "30:00"),
    (5405 * SECOND, "[mm]:ss", "90:05"),
    (5405 * SECOND, "[ss]", "5405"),
    (6.048 * SECOND, "ss.000", "06.048"),
    (60.48 * SECOND, "mm:ss.0", "01:00.5"),
    (60.48 * SECOND, "mmss.0", "01:00.5"),  # openpyxl's name for the built-in format 47
    (5405.25 * SECOND, "[m]:ss.00", "90:05.25"),
    (-1.25, "[h]:mm", "-30:00"),
]
# Here the value would be lost, hidden or misread as it is shown, or the format is not understood.
PLAIN = [
    (123456789012345, "General", "123456789012345"),
    (1.23456789012e14, 'General" kg"', "123456789012000 kg"),
    (-3.5, '"$"0.00;[Red]"$"0.00', "-$3.50"),
    (3, ";;;", "3"),
    (0.004, "#.##", "0.004"),
    (12345.6, "0.00E+00", "12345.6"),
    (0.75, "# ?/?", "0.75"),
    (1234567, '0.0,,"M"', "1234567"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "5551234"),
    (DAY, "mm-dd-yy", "2026-03-04"),
    (46085, '[$-411]ggge"年"m"月"d"日"', "2026-03-04"),
    (46085, "[$-411]aaaa", "2026-03-04"),
    (DAY, "mmmmm h A/P", "2026-03-04 15:06:07"),
    (20260304, "yyyy-mm-dd", "20260304"),
]


def workbook_of(value, format="General", **patches):
    """`patches` replace a pattern in a part of the file, for what openpyxl cannot write."""
    book = openpyxl.Workbook()
    book.active.append(["prompt"])
    book.active.cell(2, 1, value).number_format = format
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("in.xlsx", "w") as patched:
        for name in plain.namelist():
            patched.writestr(name, re.sub(*patches.get(Path(name).stem, ("", "")), plain.read(name).decode()))
    return Path("in.xlsx")


def text_of(path):
    (row,) = read_rows(path, frozenset({"prompt"}))
    return row.cells["prompt"]


@pytest.mark.parametrize(("value", "format", "shown"), AS_SHOWN + PLAIN)
def test_a_value_is_read_as_its_owner_sees_it(value, format, shown):
    assert text_of(workbook_of(value, format)) == shown


@pytest.mark.parametrize(
    ("value", "format_id", "shown"),
    [(46085, 31, "2026-03-04"), (46085, 57, "2026-03-04"), (0.75, 32, "18:00:00"), (46085, 71, "2026-03-04")],
)
def test_a_date_whose_format_is_only_a_countrys_id(value, format_id, shown):
    assert text_of(workbook_of(value, "0.00", styles=('numFmtId="2"', f'numFmtId="{format_id}"'))) == shown


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("one_x000D_\ntwo", "one\ntwo"),
        ("one_x000d_two_x000B_three", "one\ntwo\vthree"),
        ("_xD83D__xDE00_", "😀"),
        ("scan_x005F_x1024_", "scan_x1024_"),
        ("scan_x1024_", "scan_x1024_"),
    ],
)
def test_escapes_are_undone(stored, text):
    assert text_of(workbook_of(stored)) == text
