"""A request is counted before it costs anything, and costs nothing once its client has left."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine import chat_prompt
from gemma_engine.images import views
from gemma_engine.loading import open_checkpoint
from gemma_engine.types import View
from serve_app.api import intake
from serve_app.api.core import body
from serve_app.api.core.admission import Resources
from serve_app.api.core.admission.workers import Workers
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.gemma_engine.images.test_decoding import claiming
from tests.pictures import blobs, saved, user
from tests.serve_app.api.client import serving
from tests.virtual_time import in_virtual_time

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SMALL = {"prompt": "a", "max_tokens": 1}
MIB = 1 << 20


@pytest.fixture
def engine(seeing_model):
    checkpoint = open_checkpoint(str(seeing_model("gemma-e2b-like")))
    fields = {"tokenizer": checkpoint.tokenizer, "tower": checkpoint.open_tower("images").config}
    return FakeEngine(context=8192, vocab_size=checkpoint.config.vocab_size, **fields)


@pytest.fixture
def resources(monkeypatch):
    """With 64 MiB for what requests keep."""
    resources = Resources(2 << 30)
    resources.memory.limit = 64 * MIB
    monkeypatch.setattr(intake, "Resources", lambda _: resources)
    monkeypatch.setenv("KEYS", "busy\ncalm")
    return resources


@pytest.fixture
def decoder(monkeypatch):
    """It notes each picture that it begins, and then waits for `may_go`."""
    decode = views.decode

    def held(*arguments):
        held.begun.append(1)
        held.may_go.wait(30)
        return decode(*arguments)

    held.begun = []
    held.may_go = threading.Event()
    monkeypatch.setattr(views, "decode", held)
    yield held
    held.may_go.set()


def photos(salt, count=1, **fields):
    pictures = [blobs(number, 30, 20) for number in range(count)]
    return {"messages": [user(*pictures)], "max_tokens": 1, "cache_salt": salt} | fields


@asynccontextmanager
async def upload(api, length, key=""):
    """A connection that has sent its headers."""
    address = urlsplit(api.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    headers = f"Host: localhost\r\nx-api-key: {key}\r\nContent-Length: {length}"
    writer.write(f"POST {COMPLETE} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    try:
        yield reader, writer
    finally:
        writer.close()


async def status_of(reader):
    return int((await reader.readline()).split()[1])


async def test_many_choices_of_a_few_pictures_hold_them_once_and_keep_nobody_out(engine, resources):
    engine.steps_left = 0
    async with fake_dispatcher(engine) as (dispatcher, [replica]), serving(dispatcher) as api:
        many = asyncio.create_task(api.ok(CHAT, photos("choices", 3, n=128)))
        await until(lambda: len(engine.running) == 64)
        assert len(replica.uploads) == 3
        assert resources.memory.total < 8 * MIB
        small = asyncio.create_task(api.ok(COMPLETE, SMALL))
        await until(lambda: len(engine.requests) == 65)
        engine.steps_left = 100
        await asyncio.gather(many, small)
        await until(lambda: resources.memory.total == 0)


async def test_a_full_queue_refuses_pictures_before_any_is_decoded(engine, decoder):
    async with (
        fake_dispatcher(engine, max_batch=4, max_queue=8) as (dispatcher, _),
        serving(dispatcher) as api,
    ):
        posts = [asyncio.create_task(api.post(CHAT, photos(f"queue {number}"))) for number in range(40)]
        await until(lambda: sum(post.done() for post in posts) == 28)
        assert len(decoder.begun) <= 2
        decoder.may_go.set()
        assert sorted(status for status, _ in await asyncio.gather(*posts)) == [200] * 12 + [429] * 28


async def test_nothing_more_is_decoded_for_clients_that_have_left(engine, decoder, resources):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        posts = [asyncio.create_task(api.post(CHAT, photos(f"left {number}", 5))) for number in range(20)]
        await until(lambda: len(decoder.begun) == 2)
        for post in posts:
            post.cancel()
        await until(lambda: resources.memory.total == 0)
        decoder.may_go.set()
        await api.ok(CHAT, photos("stays"))
        assert (len(decoder.begun), len(engine.requests)) == (3, 1)


async def test_another_keys_picture_has_a_thread_while_one_key_has_many(engine, decoder, resources):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, api_key_env="KEYS") as api:
        busy = asyncio.gather(*(api.ok(CHAT, photos(f"thread {number}"), "busy") for number in range(10)))
        await until(lambda: len(decoder.begun) == 2)
        calm = asyncio.create_task(api.ok(CHAT, photos("thread"), "calm"))
        await until(lambda: len(decoder.begun) == 3)
        decoder.may_go.set()
        await asyncio.gather(busy, calm)


async def test_a_pictures_file_is_not_counted_as_text_which_would_make_it_wait(engine, decoder, resources):
    resources.workers = Workers(200 * MIB)  # which has room to decode two
    large = {"messages": [user(saved(blobs(0, 30, 20)) + bytes(2 * MIB))], "max_tokens": 1}
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, api_key_env="KEYS") as api:
        busy = asyncio.create_task(api.ok(CHAT, photos("not text"), "busy"))
        await until(lambda: len(decoder.begun) == 1)
        calm = asyncio.create_task(api.ok(CHAT, large | {"cache_salt": "not text"}, "calm"))
        await until(lambda: len(decoder.begun) == 2)
        assert not busy.done()
        decoder.may_go.set()
        await asyncio.gather(busy, calm)


async def test_pictures_past_a_prompts_pixels_stay_in_their_files(engine, monkeypatch):
    monkeypatch.setattr(chat_prompt, "PIXEL_BYTES", 1)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        await api.ok(CHAT, photos("files", 2))
        monkeypatch.setattr(views, "DECODING_BYTES", 0)  # which makes them too large for a replica
        await api.ok(CHAT, photos("files", 2))
    in_files, decoded = (list(sent.media.values()) for sent in engine.requests)
    assert not any(isinstance(view, View) for view in in_files)
    assert [view.decode() for view in in_files] == decoded


async def test_a_picture_that_the_router_has_no_memory_to_decode_is_refused_by_its_header(engine, decoder):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, router_bytes="1GiB") as api:
        status, reply = await api.post(CHAT, {"messages": [user(claiming(8900, 8900))]})
    assert (status, reply["error"]["code"], decoder.begun) == (413, "request_too_large", [])
    assert "--router-bytes" in reply["error"]["message"]


async def test_large_bodies_are_refused_by_their_headers_and_leave_room_for_others(engine, resources):
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher, api_key_env="KEYS") as api,
        upload(api, 23 * MIB, "busy"),
        upload(api, 23 * MIB, "busy"),
    ):
        await until(lambda: resources.memory.total > 46 * MIB)
        for length, status in ((4 * MIB, 429), (33 * MIB, 413)):
            async with upload(api, length, "busy") as (reader, _):
                assert await status_of(reader) == status
        await api.ok(COMPLETE, SMALL, "busy")
        await api.ok(COMPLETE, SMALL | {"unknown": "a" * 4 * MIB}, "calm")
    assert resources.memory.total == 0


async def test_a_reply_that_outgrows_the_memory_ends_unless_it_is_streamed(engine, resources):
    resources.memory.limit = 4 * MIB
    large = {"prompt": "a", "max_tokens": 1000, "logprobs": 20, "ignore_eos": True}  # of 4.2 MB
    engine.step_s = 0.001
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        assert (await api.post(COMPLETE, large))[0] == 413
        await until(lambda: engine.aborted)
        assert (await api.events(COMPLETE, large))[-1] == "[DONE]"


@pytest.mark.parametrize("pause_s", [3600, 10], ids=["stalls", "trickles"])
@in_virtual_time
async def test_an_upload_has_a_deadline_and_stopping_waits_no_longer(engine, pause_s):
    async def trickle():
        while True:
            writer.write(b" ")
            await asyncio.sleep(pause_s)

    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher) as api,
        upload(api, 1000) as (reader, writer),
    ):
        sending = asyncio.create_task(trickle())
        await asyncio.sleep(1)
        async with asyncio.timeout(20):
            await api.listener.close()
        sending.cancel()
        assert await status_of(reader) == 408


@in_virtual_time
async def test_a_slow_but_steady_upload_is_served(engine):
    data = json.dumps(SMALL).encode().ljust(MIB)
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher) as api,
        upload(api, MIB) as (reader, writer),
    ):
        for start in range(0, MIB, 20_000):
            await asyncio.sleep(1)
            writer.write(data[start : start + 20_000])
        assert await status_of(reader) == 200


async def test_a_million_empty_blocks_are_refused_before_they_are_parsed(api, monkeypatch):
    monkeypatch.delattr(body, "from_json")
    blocks = [{"type": "text", "text": ""}] * 1_000_000
    status, reply = await api.post(CHAT, {"messages": [{"role": "user", "content": blocks}]})
    assert status == 413 and "262,144 objects and arrays" in reply["error"]["message"]


texts = st.text('"\\,{[a', max_size=6)


def containers_in(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + sum(map(containers_in, value.values() if isinstance(value, dict) else value))


@settings(derandomize=True)
@given(st.recursive(texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=20))
def test_brackets_in_strings_are_only_text(value):
    assert body._measure(bytearray(json.dumps(value), "ascii")).containers == containers_in(value)


async def test_work_waits_for_memory_and_within_a_key_the_smaller_goes_first():
    workers = Workers(1048 * MIB)
    may_go = threading.Event()
    begun = []

    def work(name):
        begun.append(name)
        may_go.wait(30)

    sizes = {"first": 900, "large": 950, "small": 200, "light": 1}
    runs = asyncio.gather(
        *(workers.run(lambda n=name: work(n), "", size * MIB) for name, size in sizes.items())
    )
    await until(lambda: len(begun) == 2)
    assert set(begun) == {"first", "light"}
    may_go.set()
    await runs
    assert begun[2:] == ["small", "large"]
