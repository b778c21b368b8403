"""A folder of documents in, and a table out."""

import csv
import hashlib
import json
from pathlib import Path

import pytest

from gemma_engine import Engine
from serve_app.batch.output import is_worse
from serve_app.batch.recipe import Recipe, files_digest
from tests.documents import LOCK, pdf, word
from tests.fake_engine import END_OF_TURN, FakeEngine, fake_dispatcher
from tests.pictures import disc, saved
from tests.recordings import RATE, recorded, speech
from tests.serve_app.api.client import serving
from tests.serve_app.batch.running import exit_status
from tests.tiny_hearing import CONFORMER


def given(files):
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content)


def table(name="out.csv"):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@pytest.fixture
def engine():
    (engine := FakeEngine()).say("Yes", END_OF_TURN)
    return engine


@pytest.fixture
async def batch(engine):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        yield lambda *flags: exit_status("batch", *flags, "--url", api.url, "--concurrency", "1")


async def test_each_kind_of_text_makes_the_same_prompt_and_each_fault_its_row(batch, engine):
    text = "Grüße\nTotal: 12"
    good = {
        "a.pdf": pdf(text),
        "b.docx": word(*text.splitlines()),
        "c/windows.txt": f"{text}\n".replace("\n", "\r\n").encode("utf-16"),
        "d.PDF.bak": pdf(text),
    }
    bad = {
        "empty.pdf": (b"", "is empty"),
        "error page.pdf": (b"<html>Not found</html>", "is damaged, or is not a PDF"),
        "latin.txt": (text.encode("cp1252"), "--encoding cp1252"),
        "locked.pdf": (pdf(text, trailer=LOCK), "is locked with a password"),
        "scan.pdf": (pdf(disc("red")), "has a scan or a picture, and no text, on page 1"),
        "talk.mp3": (recorded(speech(RATE), "mp3"), "takes no audio"),
    }
    given(good | {name: content for name, (content, _) in bad.items()})
    given(dict.fromkeys((".DS_Store", "Thumbs.db", "~$b.docx"), b"\0"))
    assert await batch("in", "--template", "Is it paid?", "--table", "out.csv") == 3
    rows = table()
    assert list(rows) == [*good, *bad]
    assert [rows[name]["reply"] for name in good] == ["Yes"] * 4
    assert all(cause in rows[name]["error"] for name, (_, cause) in bad.items())
    (prompt,) = {request.prompt for request in engine.requests[-4:]}
    assert f"{text}\n\nIs it paid?" in engine.card.tokenizer.decode(prompt)


async def test_a_job_whose_files_lie_in_its_folder_goes_on_unless_a_document_has_changed(batch, capsys):
    given({"a.txt": b"One", "b.txt": b"Two"})
    command = "in", "--template", "Of {file}?", "--table", "in/out.csv"
    assert await batch(*command) == 0
    output = Path("in/out.csv.jsonl")
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    assert await batch(*command) == 0
    assert list(table("in/out.csv")) == ["a.txt", "b.txt"]
    given({"a.txt": b"Other"})
    assert await batch(*command) == 1
    assert "a.txt" in capsys.readouterr().err


async def test_a_picture_is_read_once_and_keeps_the_digest_that_jobs_have_stored(batch, monkeypatch):
    given({"a.gif": b"GIF89a"})
    reads = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path.name) or read_bytes(path))
    await batch("in", "--template", "Well?", "-o", "out.jsonl")
    assert reads.count("a.gif") == 1
    stored = b'[{"image_url": {"url": "data:;base64,R0lGODlh"}, "type": "image_url"}]'
    assert files_digest([Path("in/a.gif")]) == hashlib.sha256(stored).hexdigest()


def test_the_flags_reach_a_transcript_only_if_it_is_the_answer():
    def fields(template):
        recipe = Recipe(template, max_tokens=9, sampling={"repetition_penalty": 1.1})
        return recipe.transcription(Path("a.wav"), "a").keys() - {"file", "service_tier"}

    assert (fields(""), fields("Who speaks?")) == ({"max_tokens", "repetition_penalty", "seed"}, set())


def test_a_transcript_that_is_cut_off_sooner_is_worse():
    longer, shorter = (
        {"error": None, "response": {"body": {"finish_reason": "length", "usage": {"output_tokens": count}}}}
        for count in (9, 3)
    )
    assert is_worse(shorter, longer) and not is_worse(longer, shorter)


async def test_a_folder_needs_a_question(batch):
    given({"a.txt": b"One"})
    assert await batch("in", "--table", "out.csv") == 3
    assert "give --template, --schema or --choices" in table()["a.txt"]["error"]


async def test_pictures_scans_and_recordings_from_a_folder_or_a_column(hearing_model):
    pages = [disc("blue"), disc("green")]
    files = {
        "fax.tif": saved(pages[0], "TIFF", save_all=True, append_images=pages[1:]),
        "photo.png": saved(disc("red")),
        "scan.pdf": pdf(disc("red")),
        "talk.m4a": recorded(speech(RATE), "m4a"),
    }
    given(files)
    Path("list.csv").write_text("file\n" + "\n".join(f"in/{name}" for name in files))
    engine = Engine.load(hearing_model(CONFORMER), max_batch=2, introspection=False)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        flags = "--url", api.url, "--detail", "low", "--temperature", "0", "--max-tokens", "3"
        asked = *flags, "--template", "What is this?", "--table"
        assert await exit_status("batch", "in", *asked, "out.csv") == 0
        assert await exit_status("batch", "list.csv", "--file", "file", *asked, "listed.csv") == 0
        assert engine.stats.encoded_spans == 5
        assert await exit_status("batch", "in/talk.m4a", *flags, "--table", "heard.csv") == 0
        transcript = await api.openai.audio.transcriptions.create(
            model="fake", file=files["talk.m4a"], extra_body={"max_tokens": 3}
        )
    assert [row["reply"] for row in table().values()] == [
        row["reply"] for row in table("listed.csv").values()
    ]
    assert table("heard.csv")["talk.m4a"]["reply"] == transcript.text
    assert json.loads(Path("heard.csv.jsonl").read_text())["custom_id"] == "talk.m4a"
