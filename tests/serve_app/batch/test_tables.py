"""A spreadsheet in, and a spreadsheet out."""

import asyncio
import csv
import json
import re
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pytest

from gemma_engine import Engine
from serve_app.batch.errors import JobError
from serve_app.batch.recipe import Recipe
from serve_app.batch.rows import read_rows
from serve_app.batch.source import Source
from serve_app.cli import main
from tests.fake_engine import END_OF_TURN, FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving
from tests.serve_app.api.core.test_growth import lines_in
from tests.serve_app.batch.running import exit_status

TICKET = frozenset({"ticket"})
ROWS = [
    ["Ticket"],
    [],
    ["ID", "Ticket", "Opened", "Reply"],
    [7, "My parcel is late", date(2026, 3, 4)],
    [],
    [8, "=SUM(A1)?", None, "no"],
]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.rows for cell in row):
            cell.data_type = "s" if str(cell.value).endswith("?") else cell.data_type
            cell.number_format = {int: "0000", date: "d mmm yyyy"}.get(type(cell.value), cell.number_format)
    book.save("in.xlsx")
    return Path("in.xlsx")


def read_back(name):
    if name.endswith(".xlsx"):
        return [[cell.value for cell in row] for row in openpyxl.load_workbook(name).active.rows]
    assert Path(name).read_bytes().startswith(b"\xef\xbb\xbf")
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


DAY = datetime(2026, 3, 4, 15, 6, 7)


def test_a_title_is_not_the_header_and_the_sheet_is_found():
    Path("in.csv").write_text("Ticket,,\nID,Ticket,Opened,Reply\n0007,My parcel is late,4 Mar 2026,\n")
    expected = {"id": "0007", "ticket": "My parcel is late", "opened": "4 Mar 2026", "reply": ""}
    for path in (Path("in.csv"), workbook(Notes=[["Hello"]], Open=ROWS)):
        assert next(read_rows(path, TICKET)).cells == expected
        with pytest.raises(JobError, match=r"column 'tiket'.* 'ID', 'Ticket', 'Opened', 'Reply'"):
            list(read_rows(path, frozenset({"tiket"})))


def test_what_is_unclear_in_a_workbook_is_named():
    path = workbook(Open=ROWS, Closed=[["ticket"], ["a"], ['=A2&"b"']])
    for sheet, cause in {
        None: "'Open', 'Closed': choose with --sheet",
        "x": "no sheet 'x'",
        "closed": "formula in A3",
    }.items():
        with pytest.raises(JobError, match=cause):
            list(read_rows(path, TICKET, sheet=sheet))
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(JobError, match="cannot be read as a workbook"):
        list(read_rows(path, TICKET))


def test_parquet():
    import pyarrow.parquet

    columns = {
        "ID": [2**60, None],
        "Ticket": ["a", "b"],
        "On": [datetime(2026, 3, 4), DAY],
        "n": [3.0, float("nan")],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "in.parquet")
    assert [list(row.cells.values()) for row in read_rows(Path("in.parquet"), TICKET)] == [
        ["1152921504606846976", "a", "2026-03-04", "3"],
        ["", "b", "2026-03-04 15:06:07", ""],
    ]


def test_nanoseconds_and_far_dates_stop_nothing():
    import pyarrow.parquet

    columns = {
        "ticket": ["a"],
        "at": pyarrow.array([1_000_000_001], pyarrow.timestamp("ns")),
        "took": pyarrow.array([1], pyarrow.duration("ns")),
        "until": pyarrow.array([3_000_000], pyarrow.date32()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "in.parquet")
    (row,) = read_rows(Path("in.parquet"), TICKET)
    assert (row.cells["ticket"], row.cells["at"]) == ("a", "1970-01-01 00:00:01.000000001")


def test_coloured_empty_cells_in_the_last_column_and_row_are_not_read():
    book = openpyxl.load_workbook(path := workbook(Open=ROWS))
    plain = list(read_rows(path, TICKET))
    for place in ("XFD1", "XFD3", "XFD4", "XFD1048576", "A1048576"):
        book.active[place].fill = openpyxl.styles.PatternFill("solid", "FFFF00")
    book.save(path)
    assert [(row.original, row.cells["ticket"]) for row in read_rows(path, TICKET)] == [
        (row.original, row.cells["ticket"]) for row in plain
    ]


@pytest.mark.parametrize("title", [None, "Far"])
def test_a_value_in_the_last_column_costs_what_one_nearby_does(title):
    def lines_for(count, column):
        book = openpyxl.Workbook()
        for number in range(count + 1):
            book.active.append({"A": f"T{number}", column: "x"} if number else {"A": "Ticket", column: title})
        book.save(path := Path("in.xlsx"))
        return lines_in(lambda: Source(path, Recipe("{ticket}"), lambda: read_rows(path, TICKET)))

    lines_for(1, "B")  # which imports the reader
    near, far = (lines_for(8, column) - lines_for(4, column) for column in ("B", "XFD"))
    assert far < 2 * near


async def test_cells_past_the_header_keep_their_columns():
    workbook(Open=[["Ticket", None, "Team"], ["a"], ["b", None, "post", None, "far"], ["c", "near"]])
    async with fake_dispatcher(FakeEngine()) as (dispatcher, _), serving(dispatcher) as api:
        flags = "--template", "{ticket}", "--max-tokens", "1", "--table", "out.csv"
        assert await exit_status("batch", "in.xlsx", "--url", api.url, *flags) == 0
    assert [row[:-2] for row in read_back("out.csv")] == [
        ["Ticket", "", "Team", "", ""],
        ["a", "", "", "", ""],
        ["b", "", "post", "", "far"],
        ["c", "near", "", "", ""],
    ]


async def test_replies_go_beside_the_rows_as_text_and_a_finished_job_needs_no_service():
    workbook(Open=[*ROWS, [9]])
    (engine := FakeEngine()).say("=1+1", END_OF_TURN)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        command = (
            "batch",
            "in.xlsx",
            "--url",
            api.url,
            "--template",
            "{ticket}",
            "--temperature",
            "0",
            "-o",
            "job.jsonl",
        )
        assert await exit_status(*command, "--table", "out.xlsx") == 3
    assert await exit_status(*command, "--table", "out.csv") == 3
    header, fault = [*ROWS[2], "reply (2)", "error"], "the row has nothing under ticket"
    assert read_back("out.xlsx") == [
        header,
        [7, "My parcel is late", datetime(2026, 3, 4), None, "=1+1", None],
        [8, "=SUM(A1)?", None, "no", "=1+1", None],
        [9, None, None, None, None, fault],
    ]
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet["A2"].number_format, sheet["B3"].data_type, sheet["E2"].data_type) == ("0000", "s", "s")
    assert read_back("out.csv")[:3] == [
        header,
        ["0007", "My parcel is late", "4 Mar 2026", "", "'=1+1", ""],
        ["0008", "'=SUM(A1)?", "", "no", "'=1+1", ""],
    ]
    assert await exit_status(*command, "--table", "in.xlsx") == 1
    assert await exit_status(*command, "--top-k", "1") == 1  # another job


async def test_choices_a_wrapped_schema_and_greedy_rows(tiny_model, capsys):
    Path("in.csv").write_text("id,ticket\n01,late\n02,late\n")
    fields = {"team": {"enum": ["post", "bank"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    Path("wrapped.json").write_text(json.dumps({"name": "x", "strict": True, "schema": schema}))
    Path("example.json").write_text('{"team": "string"}')
    engine = Engine.load(tiny_model("gemma-27b-like"), max_batch=4, introspection=False)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        command = "batch", "in.csv", "--url", api.url, "--template", "{ticket}", "--table"
        assert await exit_status(*command, "a.xlsx", "--choices", 'post, "bank, or card"') == 0
        assert await exit_status(*command, "b.xlsx", "--schema", "wrapped.json") == 0
        assert await exit_status(*command, "c.csv", "--temperature", "0", "--max-tokens", "9") == 0
        assert await exit_status(*command, "d.csv", "--schema", "example.json") == 1
        assert "has 'team', and no keyword of JSON Schema" in capsys.readouterr().err
    header, (id, _, choice, best, *chances, error), _ = read_back("a.xlsx")
    assert header == ["id", "ticket", "choice", "probability", "p(post)", "p(bank, or card)", "error"]
    assert (id, error, sum(chances)) == ("01", None, pytest.approx(1, abs=1e-3))
    assert best == max(chances) == chances[["post", "bank, or card"].index(choice)]
    header, *rows = read_back("b.xlsx")
    assert header[2:] == ["team", "stars", "error"]
    assert rows[0][2:] == rows[1][2:]
    assert all(row[2] in ("post", "bank") and row[3] in range(1, 6) for row in rows)
    _, first, second = read_back("c.csv")
    assert first[2] == second[2] != ""


def test_an_output_named_like_a_spreadsheet_is_refused(capsys):
    Path("in.txt").write_text("Hi")
    assert main(["batch", "in.txt", "-o", "out.xlsx", "--url", "none"]) == 1
    assert "not a spreadsheet: use --table" in capsys.readouterr().err
    assert not Path("out.xlsx").exists()


@pytest.mark.parametrize("table", [Path("budget.xlsx"), Path("budget.csv")])
async def test_only_the_jobs_own_untouched_table_is_replaced(capsys, table):
    Path("in.txt").write_text("Hello")
    (engine := FakeEngine()).say("Yes, sir", END_OF_TURN)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        command = "batch", "in.txt", "--url", api.url, "--table", str(table), "--max-tokens"

        async def assert_refused(cause, *flags):
            before, num_requests = table.read_bytes(), len(engine.requests)
            assert await exit_status(*command, *flags) == 1
            assert re.search(f"{cause}.*--overwrite", capsys.readouterr().err)
            assert (table.read_bytes(), len(engine.requests)) == (before, num_requests)

        table.write_text("Someone's")
        table.chmod(0o600)
        await assert_refused("is not a table of this job's", "2")
        assert sorted(Path().iterdir()) == [table, Path("in.txt")]
        assert await exit_status(*command, "2", "--overwrite") == 0
        assert await exit_status(*command, "3", "--retry") == 0
        assert (read_back(table.name)[1][1], table.stat().st_mode & 0o777) == ("Yes", 0o600)

        table.write_bytes(table.read_bytes() + b"A note")
        await assert_refused("has been changed since", "99", "--retry")


async def test_a_file_that_appears_while_the_job_runs_is_not_replaced(capsys):
    Path("in.txt").write_text("Hello")
    (engine := FakeEngine()).steps_left = 0
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        command = "batch", "in.txt", "--url", api.url, "-o", "job.jsonl", "--table"
        job = asyncio.create_task(exit_status(*command, "a.csv"))
        await until(lambda: engine.requests)
        Path("a.csv").write_text("Someone's")
        engine.steps_left = 999
        assert await job == 1
    assert Path("a.csv").read_text() == "Someone's"
    assert await exit_status(*command, "b.csv") == 0


async def test_text_that_xml_cannot_hold_survives_the_table():
    text = "a\x01b scan_x000D_1"
    Path("in.jsonl").write_text(json.dumps({"prompt": text}))
    async with fake_dispatcher(FakeEngine()) as (dispatcher, _), serving(dispatcher) as api:
        assert await exit_status("batch", "in.jsonl", "--url", api.url, "--table", "out.xlsx") == 0
    assert read_back("out.xlsx")[1][0] == "a_x0001_b scan_x005F_x000D_1"  # as Excel spells it
    assert next(read_rows(Path("out.xlsx"), frozenset({"prompt"}))).cells["prompt"] == text
