"""The command against a mock of the service, and against the real API over a fake engine."""

import asyncio
import json
import multiprocessing
import os
import random
import signal
from pathlib import Path

import openpyxl
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gemma_engine import Engine
from serve_app.batch import service
from serve_app.batch.job import LOOKAHEAD
from serve_app.cli import main
from tests.fake_engine import END_OF_TURN, FakeEngine, fake_dispatcher, until
from tests.pictures import blobs
from tests.serve_app.api.client import serving
from tests.serve_app.batch.running import exit_status

OUT = Path("out.jsonl")
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["serve_app.cli"])  # so that a run starts in milliseconds


class Mock:
    """Answers with the prompt and its seed, and counts a token for each character of the prompt."""

    def __init__(self):
        self.bodies = []
        self.faults = {}  # by prompt: the statuses to give first; 0 breaks the connection
        self.held = set()
        self.num_health_checks = 0
        self.key = None
        self.today = "2026-03-04"
        self.healthy = self.chats = True

    async def handle(self, request):
        if request.path == "/health":
            self.num_health_checks += 1
            await until(lambda: "/health" not in self.held)
            return web.json_response({}, status=200 if self.healthy else 503)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return refusal(401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "mock", "today": self.today}]})
        body = await request.json()
        if "messages" in body and not self.chats:
            return refusal(400, code="no_chat_template")
        self.bodies.append(body)
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        await until(lambda: prompt not in self.held)
        await asyncio.sleep(body.get("seed", 0) % 4 / 1000)
        if self.faults.get(prompt):
            if not (status := self.faults[prompt].pop(0)):
                request.transport.abort()
            return refusal(status or 500)
        reason = "length" if len(prompt) > body.get("max_tokens", 99) else "stop"
        choice = {"text": prompt, "seed": body.get("seed"), "finish_reason": reason}
        usage = {"completion_tokens": min(len(prompt), body.get("max_tokens", 99))}
        return web.json_response({"choices": [choice], "usage": usage})


def refusal(status, message="refused", code=None):
    return web.json_response(
        {"error": {"message": message, "code": code}}, status=status, headers={"Retry-After": "0"}
    )


@pytest.fixture
async def mock():
    mock, app = Mock(), web.Application()
    app.router.add_route("*", "/{path:.*}", mock.handle)
    async with TestServer(app, host="127.0.0.1") as server:
        mock.url = f"http://127.0.0.1:{server.port}/v1"
        yield mock


def arguments(server, flags):
    return ["batch", "in.txt", "-o", str(OUT), "--url", server.url, *flags]


async def batch(server, *flags):
    return await exit_status(*arguments(server, flags))


def spawn(server, *flags):
    process = PROCESSES.Process(target=main, args=(arguments(server, flags),), daemon=True)
    process.start()
    return process


async def stop(process, number=signal.SIGKILL):
    os.kill(process.pid, number)
    await until(lambda: not process.is_alive())


def given(*lines):
    Path("in.txt").write_text("\n".join(lines))


def records():
    return [json.loads(line) for line in OUT.read_text().splitlines()]


def texts():
    return [None if row["error"] else row["response"]["body"]["choices"][0]["text"] for row in records()]


async def test_the_real_api_answers_in_order_and_bad_rows_get_their_line(capsys):
    too_long = json.dumps({"prompt": "x" * 999})
    own = json.dumps({"custom_id": "c", "body": {"model": "gpt-4o", "prompt": "abc", "max_tokens": 2}})
    given('{"id": 0, "prompt": "Hi"}', "", "{broken", too_long, own)
    engine = FakeEngine()
    engine.say("Yes", END_OF_TURN)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        assert await batch(api) == 3
    first, broken, long, last = records()
    assert [row["custom_id"] for row in records()] == ["0", "row-2", "row-3", "c"]
    assert first["response"]["body"]["choices"][0]["message"]["content"] == "Yes"
    assert (broken["response"], broken["error"]["line"]) == (None, 3)
    assert (long["error"]["code"], long["error"]["line"]) == ("context_length_exceeded", 4)
    assert last["response"]["body"]["choices"][0]["text"] == "Ye"
    assert "4 rows: 1 answered, 1 cut off, 2 failed" in capsys.readouterr().err


async def test_the_key_and_the_schema_are_sent_and_not_stored(mock, monkeypatch, capsys):
    given("secret")
    Path("schema.json").write_text('{"type": "object"}')
    mock.key, mock.chats = "key-1", False
    assert await batch(mock, "--api-key", "wrong") == 1
    assert "--api-key" in capsys.readouterr().err
    monkeypatch.setenv("GEMMA_SERVE_API_KEY", "key-1")
    assert await batch(mock, "--schema", "schema.json", "--system", "secret") == 0
    body = mock.bodies[-1]
    assert (body["prompt"], body["service_tier"]) == ("secret\n\nsecret", "flex")
    described = {"name": "reply", "schema": {"type": "object"}, "strict": True}
    assert body["response_format"] == {"type": "json_schema", "json_schema": described}
    assert not any(word in Path("out.jsonl.job").read_text() for word in ("secret", "key-1"))


async def test_passing_faults_are_retried_and_a_retry_redoes_only_bad_rows(mock):
    given("a", "b", "c", "d", "e", "long")
    mock.faults = {"a": [429] * 4, "b": [503, 0], "c": [422], "d": [504] * 3, "e": [0] * 3}
    assert await batch(mock, "--max-tokens", "2") == 3
    assert texts() == ["a", "b", None, None, None, "long"]
    mock.bodies.clear()
    assert await batch(mock, "--retry", "--max-tokens", "9") == 0
    assert texts() == ["a", "b", "c", "d", "e", "long"]
    sent = sorted((body["messages"][0]["content"], body["max_tokens"]) for body in mock.bodies[1:])
    assert sent == [("c", 9), ("d", 9), ("e", 9), ("long", 9)]


async def test_a_retry_leaves_no_row_worse_than_it_was(mock, capsys):
    given("refused", "shorter")
    assert await batch(mock, "--max-tokens", "4") == 0
    before = OUT.read_bytes()
    mock.faults = {"refused": [400]}
    assert await batch(mock, "--retry", "--max-tokens", "2") == 0
    assert OUT.read_bytes() == before
    assert "The cut-off reply stays in 2 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "temperatures"),
    [
        (["--schema", "schema.json"], [0, 0.9, None]),
        (["--schema", "schema.json", "--seed", "1"], [0, 0.9, None]),
        (["--schema", "schema.json", "--temperature", "0.5"], [0.5, 0.9, 0.5]),
        (["--schema", "schema.json", "--top-p", "0.5"], [None, 0.9, None]),
        ([], [None, 0.9, None]),
    ],
)
async def test_extraction_is_greedy_unless_the_flags_or_a_row_say_how_to_sample(mock, flags, temperatures):
    bodies = [{"prompt": "a"}, {"prompt": "b", "temperature": 0.9}, {"prompt": "c", "top_k": 5}]
    given(*(json.dumps({"body": body}) for body in bodies))
    Path("schema.json").write_text('{"type": "object"}')
    assert await batch(mock, *flags, "--concurrency", "1") == 0
    assert [body.get("temperature") for body in mock.bodies[1:]] == temperatures


async def test_a_job_keeps_the_date_on_which_it_began(mock, capsys):
    given("a", "b")
    mock.faults = {"b": [400]}
    assert await batch(mock) == 3
    mock.today = "2026-03-05"
    assert await batch(mock, "--retry", "--today", "2026-03-06") == 1
    assert "another --today" in capsys.readouterr().err
    assert await batch(mock, "--retry") == 0
    assert [body["today"] for body in mock.bodies if "seed" in body] == ["2026-03-04"] * 3


@pytest.mark.parametrize("statuses", [[401], [404], [503] * 3, [0] * 3])
async def test_a_fault_of_the_service_stops_the_job_and_writes_no_error_row(mock, capsys, statuses):
    given("a", "b", "c")
    mock.faults, mock.healthy = {"b": list(statuses)}, False
    assert await batch(mock) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert texts() in ([], ["a"])
    assert await batch(mock) == 0
    assert texts() == ["a", "b", "c"]


async def test_a_slow_service_is_waited_for_and_a_frozen_one_stops_the_job(mock, capsys, monkeypatch):
    monkeypatch.setattr(service, "SILENCE_S", 0.01)
    given("a")
    mock.held = {"a"}
    running = asyncio.create_task(batch(mock))
    await until(lambda: len(mock.bodies) == 2)
    asked = mock.num_health_checks
    await until(lambda: mock.num_health_checks >= asked + 3)
    assert len(mock.bodies) == 2 and not running.done()
    monkeypatch.setattr(service, "HEALTH_TIMEOUT_S", 0.01)
    mock.held.add("/health")
    assert await running == 1
    assert "is down" in capsys.readouterr().err and not texts()
    mock.held.clear()


async def test_another_jobs_output_is_left_alone(mock, capsys):
    async def refused(message, *flags):
        before = OUT.read_bytes()
        assert await batch(mock, *flags) == 1
        assert message in capsys.readouterr().err
        assert OUT.read_bytes() == before

    given("a", "b")
    OUT.write_text("mine")
    await refused("has no out.jsonl.job")
    OUT.unlink()
    assert await batch(mock) == 0
    await refused("another --system", "--system", "Hi")
    await refused("another --template", "--template", "Say {prompt}", "--retry")
    await refused("add --retry", "--max-tokens", "5")
    given("a", "c")
    await refused("another input")
    given("a", "b")
    for foreign in ("mine", '{"id": "other"}\n'):
        OUT.write_text(foreign)
        await refused("line 1 of")
    Path("out.jsonl.job").write_text('{"format": 3}')
    await refused("upgrade")


async def test_a_slow_row_bounds_the_lookahead_and_a_second_run_is_refused(mock, capsys):
    given(*map(str, range(100)))
    mock.held = {"0"}
    process = spawn(mock, "--concurrency", "2")
    await until(lambda: len(mock.bodies) > 2 * LOOKAHEAD)
    assert await batch(mock) == 1
    assert "another run" in capsys.readouterr().err
    await stop(process, signal.SIGTERM)
    mock.held = set()
    assert (process.exitcode, len(mock.bodies)) == (130, 1 + 2 * LOOKAHEAD)


async def test_a_torn_last_line_is_redone(mock):
    given("a", "b")
    await batch(mock)
    whole = OUT.read_bytes()
    for size in (1, 60, whole.index(b"\n"), whole.index(b"\n") + 9, len(whole) - 1):
        OUT.write_bytes(whole[:size])
        assert await batch(mock) == 0
        assert OUT.read_bytes() == whole


async def test_kills_at_random_moments_change_nothing(mock):
    chance = random.Random(5)
    given(*("x" * (n % 3) + f"{n:03}" for n in range(400)))
    phases = [("--max-tokens", "3"), ("--max-tokens", "9", "--retry")]
    expected = []
    for flags in phases:
        assert await batch(mock, *flags) == 0
        expected.append(OUT.read_bytes())
    assert expected[0] != expected[1]
    OUT.unlink()
    for flags, content in zip(phases, expected, strict=True):
        for _ in range(8):
            goal = len(mock.bodies) + chance.randrange(25)
            process = spawn(mock, *flags, "--concurrency", "3")
            await until(lambda goal=goal: len(mock.bodies) >= goal)
            await asyncio.sleep(chance.random() / 200)
            await stop(process)
        before = len(mock.bodies)
        assert await batch(mock, *flags) == 0
        assert OUT.read_bytes() == content
        assert 1 < len(mock.bodies) - before < (266 if "--retry" in flags else 400)  # earlier work was kept
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "out.jsonl", "out.jsonl.job"]


async def test_a_job_of_format_1_is_continued(mock):
    """Users have such files, so these values never change. The digests are from sha256sum."""
    nothing = "74234e98afe7498fb5daf1f36ac2d78acc339464f950703b8c019892f982b90b"
    job = {
        "input": "961182bf5faa80c719895b147d52cdef2a95549db7a32e8ef5de7af0b8306a36",
        "model": "mock",
        "template": "d8c1dadc35688721c3e4ebbadff50e17cfcafd19f7459900b59939a8bdb3b7c2",
        "system": nothing,
        "schema": nothing,
        "max_tokens": None,
    }
    first = {
        "id": "batch_req_f1a7fb7558aa8b4e_1",
        "custom_id": "row-1",
        "response": None,
        "error": {"line": 1},
    }
    given("a", "b")
    Path("out.jsonl.job").write_text(json.dumps({"format": 1, "job": job}))
    OUT.write_text(json.dumps(first) + "\n")
    assert await batch(mock) == 3
    assert texts() == [None, "b"]
    assert mock.bodies[-1]["seed"] == 0xD46956579625


async def test_a_job_of_format_1_keeps_its_sampling_and_its_reading_of_a_workbook(mock):
    """The state is as the release of format 1 wrote it for this input."""
    book = openpyxl.Workbook()
    book.active.append(["prompt"])
    for value, format in [
        ("a_x000D_\nb", "@"),
        (12.5, 'General" kg"'),
        (0.0625, "[mm]:ss"),
        (46085, "d mmm yy"),
    ]:
        book.active.cell(book.active.max_row + 1, 1, value).number_format = format
    book.save("in.txt")
    Path("schema.json").write_text('{"type": "object"}')
    job = {
        "input": "c1283081ae779709122bfdbd9cfe3f7cb832f85f1f2234ff950ab2d7b638c3e7",
        "model": "mock",
        "template": "d8c1dadc35688721c3e4ebbadff50e17cfcafd19f7459900b59939a8bdb3b7c2",
        "system": "74234e98afe7498fb5daf1f36ac2d78acc339464f950703b8c019892f982b90b",
        "schema": "ff419ebbeba438f66900abe77818ce940702bdfe70fa173cb94beecee8d3f112",
        "max_tokens": None,
    }
    first = {"id": "batch_req_88570e30ed6de34f_1", "response": None, "error": {"message": "failed"}}
    Path("out.jsonl.job").write_text(json.dumps({"format": 1, "job": job}) + "\n")
    OUT.write_text(json.dumps(first) + "\n")
    for flags, status in (([], 3), (["--retry"], 0)):  # the second run reads the state in its new format
        assert await batch(mock, "--schema", "schema.json", "--table", "out.csv", *flags) == status
    assert texts() == ["a_x000D_\nb", "12.5", "1:30:00", "4 Mar 26"]
    assert {(body["today"], body.get("temperature")) for body in mock.bodies if "seed" in body} == {
        ("2024-07-26", None)
    }


async def test_a_state_that_a_kill_cut_short_is_the_one_before(mock):
    given("a")
    assert await batch(mock, "--table", "a.csv") == 0
    with Path("out.jsonl.job").open("a") as state:
        state.write('\n{"format": 2, "jo')
    assert [await batch(mock, "--table", name) for name in ("a.csv", "b.xlsx", "b.xlsx")] == [0, 0, 0]


async def test_a_column_of_image_paths(seeing_model, capsys):
    Path("scans").mkdir()
    blobs(0, 30, 30).save("scans/a b.png")
    Path("scans/broken.png").write_bytes(b"nothing")
    rows = ['"scans/a b.png"', str(Path("scans/a b.png").absolute()), "gone.png", "scans/broken.png", ""]
    given("id\tScan", *(f"{number}\t{cell}" for number, cell in enumerate(rows)))
    engine = Engine.load(seeing_model("gemma-27b-like"), max_batch=2, introspection=False)
    flags = "--template", "What is this?", "--max-tokens", "2", "--image"
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        assert await batch(api, *flags, "scan") == 3
        assert await batch(api, *flags, "scan", "--image", "scan") == 1
        assert "belongs to a job with another" in capsys.readouterr().err
        blobs(1, 30, 30).save("scans/a b.png")
        assert await batch(api, *flags, "scan") == 1
        assert "line 2 of the input names, which has changed" in capsys.readouterr().err
    assert [row["error"] for row in records()[:2]] == [None, None] and engine.stats.encoded_spans == 1
    causes = "there is no file gone.png", "broken.png is damaged", "the row has nothing under scan"
    assert all(cause in row["error"]["message"] for row, cause in zip(records()[2:], causes, strict=True))
