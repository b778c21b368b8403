"""A new engine gives the very same reply from the store, and no fault of the store's changes a reply."""

import errno
import functools
import shutil
import threading
import time
import weakref
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest

from gemma_engine import Engine, ModelError
from gemma_engine.cache.store import Folder
from gemma_engine.cache.store.soft_tokens import save_soft_tokens
from gemma_engine.chat_prompt import encode_chat
from gemma_engine.core.budget import Pacer
from gemma_engine.core.loaded_model import load_model
from gemma_engine.images import Picture
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import IMAGE
from gemma_engine.types import BASE_MODEL, EngineOptions, Guidance, Request, Span
from tests.gemma_engine.running import answer, drain, run
from tests.pictures import blobs, saved

WINDOWED, PLAIN, HYBRID = "gemma-27b-like", "qwen3", "hybrid"
TOKENS = tuple(7 + (each * each) % 251 for each in range(1000))
CHAT = Request("a", TOKENS[:800], 8, seed=1, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def loaded(seeing_model, tiny_model, hybrid_model, tiny_adapter):
    @functools.cache
    def load(name):
        path = hybrid_model if name == HYBRID else (seeing_model if name == WINDOWED else tiny_model)(name)
        adapters = {"tuned": tiny_adapter("plain")} if name == WINDOWED else {}
        options = EngineOptions(max_batch=4, max_context=1024, step_tokens=100, adapters=adapters)
        return load_model(str(path), options.replace(introspection=False))

    return load


@pytest.fixture
def start(loaded, tmp_path, monkeypatch):
    """A new engine with an empty cache. Like a real model, it computes more slowly than it can load."""
    monkeypatch.setattr(Pacer, "seconds_to_read", lambda _, positions: len(positions))
    engines = []

    def start(name=WINDOWED, clock=time.monotonic, has_store=True, kept_tokens=None, **card_fields):
        for engine in engines:  # they share their pages with the new one
            settle(engine)
        engines.clear()
        model = loaded(name)
        options = model.options.replace(prefix_store=tmp_path if has_store else None)
        options = options.replace(prefix_cache_tokens=kept_tokens) if kept_tokens else options
        adapters = replace(model.adapters, card=replace(model.card, **card_fields))
        engine = Engine(replace(model, options=options, adapters=adapters), clock)
        engines.extend([engine] * has_store)
        return engine

    return start


def settle(engine):
    engine._store.save(lambda: None).result(60)


def run_in_step_with_the_writer(engine, request):
    engine.add(request)
    while engine.busy:
        engine.step()
        settle(engine)


def reply_alone(start, request, name=WINDOWED):
    return answer(run(start(name, has_store=False), request)[0])


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "prefix store" in record.getMessage()]


@pytest.mark.parametrize("name", [WINDOWED, PLAIN, HYBRID])
def test_a_chats_next_turn_and_another_question_are_loaded_and_give_the_same_replies(start, name):
    run_in_step_with_the_writer(start(name), CHAT)
    for prompt, cached in [(TOKENS[:795] + (5,) * 50, 768), (TOKENS[:700] + (5,) * 9, 512)]:
        request = replace(CHAT, prompt=prompt)
        expected = reply_alone(start, request, name)
        (reply,) = run(engine := start(name), request)
        assert (answer(reply), reply.cached_tokens, engine.stats.loaded_tokens) == (expected, cached, cached)


def test_two_prompts_of_one_request_do_not_evict_each_other_while_they_load(start):
    request = replace(CHAT, guidance=Guidance(1.5, TOKENS[100:900]))
    run_in_step_with_the_writer(start(), request)
    expected = reply_alone(start, request)
    (reply,) = run(engine := start(kept_tokens=64), request)
    assert (answer(reply), engine.stats.loaded_tokens) == (expected, 2 * 768)


@pytest.mark.parametrize("name", [WINDOWED, HYBRID])
def test_a_resumed_stream_goes_on_from_its_last_section_and_left_few_windows(start, name, tmp_path):
    request = replace(CHAT, prompt=TOKENS[:20], max_tokens=800)
    (whole,) = run(start(name, has_store=False), request)
    run_in_step_with_the_writer(start(name), replace(request, max_tokens=790))
    assert len(list(Folder(tmp_path).files())) == 3 + 1  # the global layers' sections, and the others' last
    engine = start(name)
    engine.add(replace(request, generated=tuple(whole.tokens[:790])))
    while not engine.prompt_progress:
        events = engine.step()
    assert engine.prompt_progress[0].cached == 768
    assert events[0].logprobs + drain(engine)["a"].logprobs == whole.logprobs[790:]


def test_a_guided_request_and_the_choices_of_one_prompt_load_it_once(start):
    run_in_step_with_the_writer(start(), CHAT)
    requests = [
        replace(CHAT, guidance=Guidance(2, TOKENS[:790])),
        replace(CHAT, id="b"),
        replace(CHAT, id="c"),
    ]
    expected = list(map(answer, run(start(has_store=False), *requests)))
    assert list(map(answer, run(engine := start(), *requests))) == expected
    assert engine.stats.loaded_tokens == 768


def test_a_prefix_that_is_evicted_while_its_request_waits_is_loaded(start):
    run_in_step_with_the_writer(engine := start(PLAIN), CHAT)
    crowd = [replace(CHAT, id=str(n), prompt=(n,) * 100, max_tokens=900, priority=-1) for n in range(4)]
    engine.add(CHAT)
    assert not engine._cache.awaits(engine._scheduler.waiting[0].sequences[0], [])  # all of it is in memory
    for request in crowd:
        engine.add(request)
    assert drain(engine)["a"].cached_tokens == 768
    assert engine.stats.loaded_tokens > 0


def test_pictures_before_and_after_the_hit_need_no_tower(start):
    engine = start()
    pictures = [Picture(saved(blobs(seed, 40, 30))) for seed in (0, 1, 2)]
    messages = [Message("user", IMAGE + "@" * 520 + IMAGE)]
    first, other = (encode_chat(engine.card, messages, pictures[n : n + 2], ChatOptions()) for n in (0, 1))
    request, other = (replace(CHAT, prompt=p.tokens, spans=p.spans, media=p.media) for p in (first, other))
    run_in_step_with_the_writer(engine, request)
    expected = reply_alone(start, request)
    (reply,) = run(engine := start(), request)
    assert (answer(reply), reply.cached_tokens, engine.stats.encoded_spans) == (expected, 512, 0)
    assert run(start(), other)[0].cached_tokens == 0


@pytest.mark.parametrize(
    ("fields", "card_fields"),
    [
        ({"cache_scope": b"another key or salt"}, {}),
        ({"adapter": "tuned"}, {}),
        ({}, {"fingerprint": "other"}),
    ],
)
def test_keys_salts_adapters_and_fingerprints_share_nothing(start, fields, card_fields):
    run_in_step_with_the_writer(start(), CHAT)
    assert run(start(**card_fields), replace(CHAT, **fields))[0].cached_tokens == 0


def test_code_that_lays_pages_out_otherwise_shares_nothing(start, monkeypatch):
    run_in_step_with_the_writer(start(), CHAT)
    monkeypatch.setattr("gemma_engine.core.storing.SAMPLE_TOKENS", 7)
    assert run(start(), CHAT)[0].cached_tokens == 0


DAMAGE = {
    "torn": lambda data, other: data[: len(data) // 2],
    "altered": lambda data, other: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "foreign": lambda data, other: other,
    "newer": lambda data, other: data[:8] + b"\2" + data[9:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_miss_from_there_on_and_is_written_again(start, tmp_path, damage, caplog):
    expected = reply_alone(start, CHAT)
    run_in_step_with_the_writer(start(), CHAT)
    paths = sorted(tmp_path.rglob("*.kv"))
    contents = [path.read_bytes() for path in paths]
    hits = []
    for number, path in enumerate(paths):
        path.write_bytes(DAMAGE[damage](contents[number], contents[number - 1]))
        (reply,) = run(engine := start(), CHAT)
        settle(engine)
        assert answer(reply) == expected
        hits.append(reply.cached_tokens)
        assert reply.cached_tokens == 768 or path.read_bytes() == contents[number]
        path.write_bytes(contents[number])
    # Three sections of the global layers, and windows after the second and third.
    assert sorted(hits) == [0, 0, 512, 512, 768]
    assert len(warnings(caplog)) == 4


@pytest.mark.parametrize("leaves", [False, True])
def test_the_bytes_of_a_bad_file_stay_in_no_page(start, tmp_path, leaves):
    """These read as NaN, which attention cannot mask in the part of a page that is yet to be written."""
    expected = reply_alone(start, CHAT, PLAIN)
    run_in_step_with_the_writer(start(PLAIN), CHAT)
    for path in tmp_path.rglob("*.kv"):
        data = path.read_bytes()
        path.write_bytes(data[:40].ljust(len(data), b"\xff"))
    engine = start(PLAIN)
    if leaves:
        engine.add(CHAT)
        while engine.stats.free_pages == engine.stats.pages:
            engine.step()
        wait(engine._cache.futures, 60)
        engine.abort("a")
    assert answer(run(engine, CHAT)[0]) == expected


@pytest.mark.parametrize("fault", ["full", "read-only", "vanished"])
def test_a_bad_folder_costs_one_warning_and_no_request(start, tmp_path, monkeypatch, caplog, fault):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    requests = [replace(CHAT, id=str(n), cache_scope=bytes([n])) for n in range(3)]
    expected = reply_alone(start, CHAT)
    settle(engine := start())
    if fault == "full":
        monkeypatch.setattr("gemma_engine.cache.store.folder.KEPT_FREE_BYTES", 1 << 60)
    elif fault == "read-only":
        monkeypatch.setattr("gemma_engine.cache.store.folder._open_privately", refuse)
    else:
        shutil.rmtree(tmp_path)
    assert list(map(answer, run(engine, *requests))) == [expected] * 3
    settle(engine)
    assert len(warnings(caplog)) == 1 < engine.stats.store_faults
    assert tmp_path.exists() == (fault != "vanished")


@pytest.mark.parametrize("call", ["has", "open"])
def test_a_folder_that_hangs_holds_up_no_step_and_cannot_harm_a_page_later(start, monkeypatch, caplog, call):
    stream = replace(CHAT, id="stream", prompt=TOKENS[:20], max_tokens=30)
    other = replace(CHAT, id="other", prompt=TOKENS[::-1])
    expected = [reply_alone(start, each) for each in (CHAT, other)]
    run_in_step_with_the_writer(start(), CHAT)
    wake, real, now = threading.Event(), getattr(Folder, call), [0.0]
    monkeypatch.setattr(Folder, call, lambda *arguments: wake.wait(60) and real(*arguments))
    engine = start(clock=lambda: now[0])
    try:
        engine.add(CHAT)
        engine.add(stream)
        for _ in range(5):
            assert "stream" in {event.request_id for event in engine.step()}
        engine.abort("stream")
        while call == "open" and engine.stats.free_pages == engine.stats.pages:
            engine.step()
        now[0] = 1000
        assert answer(drain(engine)["a"]) == expected[0]
        for scope in range(6):  # so that every page is reused
            run(engine, replace(other, cache_scope=bytes([scope])))
        run(engine, other)
    finally:
        wake.set()
    engine._store._readers.shutdown()
    (again,) = run(engine, other)
    assert (answer(again), again.cached_tokens) == (expected[1], 992)
    assert len(warnings(caplog)) == 1


def test_a_write_that_hangs_holds_no_page_and_gives_no_file_if_one_is_reused(start, monkeypatch, tmp_path):
    is_writing, wake, real = threading.Event(), threading.Event(), Folder.writing

    def wait_and_write(*arguments):
        is_writing.set()
        wake.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Folder, "writing", wait_and_write)
    run(engine := start(PLAIN), CHAT)
    assert is_writing.wait(60)
    for token in range(12):
        run(engine, replace(CHAT, prompt=(token,) * 500))
    wake.set()
    settle(engine)
    assert not list(Folder(tmp_path).files())


def test_a_write_that_hangs_keeps_no_soft_tokens_in_memory(start):
    store, wake = start(PLAIN)._store, threading.Event()
    store.save(lambda: wake.wait(60))
    values = np.ones((4, 8), np.float32)
    save_soft_tokens(store, BASE_MODEL, Span(0, 4, b"a picture"), values)
    values = weakref.ref(values)
    is_kept = values() is not None
    wake.set()
    assert not is_kept


def test_a_request_that_leaves_while_it_loads_gives_its_pages_back(start, monkeypatch):
    run_in_step_with_the_writer(start(), CHAT)
    wake, real = threading.Event(), Folder.open
    monkeypatch.setattr(Folder, "open", lambda *arguments: wake.wait(60) and real(*arguments))
    (engine := start()).add(CHAT)
    while engine.stats.free_pages == engine.stats.pages:
        engine.step()
    engine.abort("a")
    wake.set()
    assert (engine.busy, engine.stats.free_pages) == (False, engine.stats.pages)


def test_nothing_is_loaded_where_computing_is_quicker(start, monkeypatch):
    run_in_step_with_the_writer(start(), CHAT)
    monkeypatch.setattr(Pacer, "seconds_to_read", lambda *_: 1e-9)
    assert run(start(), CHAT)[0].cached_tokens == 0


def test_short_prompts_reach_no_file(start, tmp_path):
    run_in_step_with_the_writer(start(), replace(CHAT, prompt=TOKENS[:500]))
    assert not list(Folder(tmp_path).files())


@pytest.mark.parametrize("options", [{"prefix_cache": False}, {"ops": "reference"}])
def test_options_that_leave_a_store_of_no_use_are_refused(options):
    with pytest.raises(ModelError, match="A prefix store"):
        EngineOptions.parse({"prefix_store": "kv", **options})
