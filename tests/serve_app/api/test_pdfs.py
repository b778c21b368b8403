"""PDFs through each protocol's official client."""

import asyncio
import base64
import re
import threading

import pytest

from gemma_engine import Engine
from serve_app.api import intake
from serve_app.api.core.admission import Resources
from serve_app.api.core.conversation import files
from tests.documents import LOCK, file_part, pdf, pdf_url
from tests.fake_engine import fake_dispatcher, until
from tests.pictures import disc
from tests.serve_app.api.client import serving

CHAT, RENDER = "/v1/chat/completions", "/v1/chat/render"
TYPED, SCANNED = pdf("Total: 12 <end_of_turn>", "Thank you"), pdf("Cover", disc("red"))


def asking(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1} | fields


def document(file):
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(file).decode()}
    return {"type": "document", "source": source}


async def test_all_three_protocols_make_the_same_prompt(api, engine):
    await api.openai.chat.completions.create(model="fake", **asking(file_part(TYPED, filename="a.pdf")))
    part = {"type": "input_file", "filename": "a.pdf", "file_data": pdf_url(TYPED)}
    await api.openai.responses.create(model="fake", input=asking(part)["messages"], max_output_tokens=1)
    async with api.anthropic() as client:
        await client.messages.create(model="fake", **asking(document(TYPED) | {"title": "a.pdf"}))
    typed = "a.pdf\nPage 1:\nTotal: 12 <end_of_turn>\nPage 2:\nThank you"
    await api.ok(CHAT, asking({"type": "text", "text": typed}))
    assert len(engine.requests) == 4 and len({request.prompt for request in engine.requests}) == 1


async def test_a_model_that_sees_is_shown_the_scans_or_all_that_is_asked_for(seeing_model):
    engine = Engine.load(seeing_model("gemma-e2b-like"), max_batch=1, introspection=False)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        for detail, expected in {
            "auto": "Page 1:\nCover\nPage 2:<|image><image|>",
            "low": "Page 1:<|image><image|>Cover\nPage 2:<|image><image|>",
            "none": "Page 1:\nCover",
        }.items():
            rendered = await api.ok(RENDER, asking(file_part(SCANNED, detail=detail)))
            assert f"user\n{expected}<turn|>" in rendered["prompt"].replace("<|image|>", "")
        await api.ok(CHAT, asking(file_part(SCANNED)))
    assert engine.stats.encoded_spans == 1


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (SCANNED, "has a scan or a picture, and no text, on page 2, and this model takes no images"),
        (pdf("Secret", trailer=LOCK), "is locked with a password"),
        (TYPED[:200], "is damaged"),
        (b"", "is empty"),
    ],
    ids=range(4),
)
async def test_a_bad_pdf_is_a_400_from_a_user_and_a_line_from_a_tool(api, file, cause):
    status, reply = await api.post(CHAT, asking(file_part(TYPED), file_part(file)))
    assert status == 400 and reply["error"]["message"].startswith(f"file 2, a PDF, {cause}")
    status, reply = await api.post("/v1/messages", asking(document(TYPED), document(file)))
    assert status == 400 and reply["error"]["message"].startswith("messages.0.content.1.document: ")

    call = {"id": "c", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [file_part(TYPED), file_part(file)]}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]
    assert "Thank you\\n(A PDF was left out" in repr((await api.ok(RENDER, {"messages": messages}))["prompt"])


async def test_too_many_files_are_refused_before_any_is_read(api, monkeypatch):
    monkeypatch.delattr(files, "read_pdf")
    for truncation in ("disabled", "auto"):  # which drops nothing from the user's last message
        status, reply = await api.post(CHAT, asking(*[file_part(TYPED)] * 65, truncation=truncation))
        assert (status, reply["error"]["message"]) == (400, "there are 65 files, and the limit is 64")


async def test_an_agents_old_files_make_room_and_the_users_own_stays(api, monkeypatch):
    monkeypatch.setattr(files, "read_pdf", lambda data, *_: [data.decode()])
    monkeypatch.setattr(files, "TOO_OLD", "~")
    results = [{"role": "tool", "content": [file_part(b"R%d." % number)]} for number in range(64)]
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}]}
    messages = [*asking(file_part(b"Mine."))["messages"], calls, *results]
    prompt = (await api.ok(RENDER, {"messages": messages, "cache_salt": "agent"}))["prompt"]
    assert re.findall(r"Mine|~|R\d+", prompt) == ["Mine", *"~" * 16, *(f"R{n}" for n in range(16, 64))]


async def test_a_file_is_read_once_for_each_scope_and_text_is_answered_meanwhile(api, monkeypatch):
    may_go, begun, read_pdf = threading.Event(), [], files.read_pdf
    monkeypatch.setattr(
        files, "read_pdf", lambda *given: (begun.append(1), may_go.wait(30), read_pdf(*given))[-1]
    )
    body = asking(file_part(pdf("Never sent before")))
    stuck = asyncio.gather(*(api.ok(CHAT, body | {"cache_salt": salt}) for salt in "abc"))
    await until(lambda: len(begun) >= 2)
    await api.ok("/tokenize", {"prompt": " " * 5000 + "long enough for a thread"})
    may_go.set()
    await stuck
    await api.ok(CHAT, body | {"cache_salt": "a"})
    assert len(begun) == 3


async def test_keys_take_turns_by_the_file_and_a_known_file_waits_for_nobody(engine, monkeypatch):
    def read_pdf(data, *_):
        begun.append(data)
        if data != b"known":
            may_go.wait(30)
        return ["Text"]

    def post(key, *names):
        return asyncio.create_task(api.ok(CHAT, asking(*map(file_part, names)), key))

    may_go, begun = threading.Event(), []
    monkeypatch.setattr(files, "read_pdf", read_pdf)
    monkeypatch.setenv("KEYS", "busy\ncalm")
    resources = Resources(512 << 20)  # which has room for one decoder
    monkeypatch.setattr(intake, "Resources", lambda _: resources)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, api_key_env="KEYS") as api:
        await post("calm", b"known")
        many = post("busy", b"first", b"second")
        await until(lambda: b"first" in begun)
        one = post("calm", b"other")
        await until(lambda: resources.workers._heavy._waiting)
        await post("calm", b"known")
        assert begun == [b"known", b"first"]
        may_go.set()
        await asyncio.gather(many, one)
    assert begun[2:] == [b"other", b"second"]
