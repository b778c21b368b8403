"""A cache takes memory as it is used, and is planned for as if it were full."""

import psutil
import pytest

from gemma_engine import Engine
from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.system import memory
from gemma_engine.types import Request
from tests.gemma_engine.running import answer, run


def test_fresh_pages_are_taken_only_to_spare_the_allowed_prefixes():
    allocator, taken = PageAllocator(size=9, prefix_pages=2), []
    for key in (None, None, b"a", b"b", b"c", b"d", b"e"):
        taken.append(page := allocator.allocate())
        if key:
            allocator.remember(page, key)
        allocator.release(page)
    assert taken == [0, 0, 0, 1, 2, 0, 1]
    assert [allocator.find(key) for key in (b"a", b"b", b"c", b"d", b"e")] == [None, None, 2, 0, 1]
    assert sorted(allocator.allocate() for _ in range(allocator.free)) == list(range(9))


def test_favourites_outlast_other_prefixes_but_leave_them_a_quarter():
    allocator = PageAllocator(size=8)

    def cache(key, is_favourite=False):
        allocator.remember(page := allocator.allocate(), key)
        allocator.release(page)
        if is_favourite:
            allocator.favour(key)

    for key in "abcdefg":
        cache(key, is_favourite=True)
    for _ in range(3):  # a page that nobody can find is reused before any of them
        allocator.release(allocator.allocate())
    assert allocator.find("a") == 0
    for key in "wxyz":
        cache(key)
    assert [key for key in "abcdefgwxyz" if allocator.find(key) is not None] == list("bcdefgyz")


def test_shrinking_waits_for_held_pages_and_can_be_undone():
    allocator = PageAllocator(size=6)
    pages = [allocator.allocate() for _ in range(6)]
    for page in pages:
        allocator.remember(page, bytes([page]))
    for page in (0, 1, 2, 3, 5):
        allocator.release(page)
    sighting = allocator.sight(bytes([3]))
    assert allocator.shrink(2) == range(5, 6)
    assert (allocator.size, allocator.free, allocator.is_unchanged(sighting)) == (3, 2, False)
    assert [allocator.find(bytes([page])) for page in pages] == [0, 1, None, None, 4, None]
    allocator.release(4)
    assert allocator.shrink(3) == range(3, 5)
    allocator.resize(6)
    assert sorted(allocator.allocate() for _ in range(allocator.free)) == pages


def test_a_cap_gives_the_memory_of_earlier_prompts_back_and_changes_no_reply(tiny_model, monkeypatch):
    monkeypatch.setattr("gemma_engine.core.engine.has_memory_to_spare", lambda: True)
    monkeypatch.setattr("gemma_engine.core.engine.MEMORY_PERIOD_S", 0)
    engine = Engine.load(tiny_model("qwen3"), max_batch=1, max_context=512, memory_share=memory.GIB)
    requests = [Request("a", (token,) * 480, 20, logprobs=1, ignore_eos=True) for token in range(1, 41)]
    expected = [run(engine, request)[0] for request in requests]
    [group] = engine._model.layout.groups
    [pages] = engine._model.runner.page_memory()
    assert pages[:, 1199].any()

    engine.add(requests[-1])  # which holds the last pages
    [reply] = engine.step()
    engine.cap_memory(1)
    reply.extend(engine.run_until_idle()["a"])
    assert (reply.tokens, reply.logprobs) == (expected[-1].tokens, expected[-1].logprobs)
    assert engine.stats.pages == group.pages
    assert not pages[:, group.pages + 2 : 1200].any()

    engine.cap_memory(None)
    again = [run(engine, request)[0] for request in (*requests[1:4], requests[1])]
    assert [answer(each) for each in again[:3]] == [answer(each) for each in expected[1:4]]
    assert again[-1].cached_tokens == 464


def test_a_large_cache_is_not_resident_but_is_reserved(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    process = psutil.Process()
    before = process.memory_info().rss
    engine = Engine.load(tiny_model("qwen3"), cache_bytes=2 * memory.GIB, max_batch=2)
    run(engine, Request("a", tuple(range(300)), 9))
    assert process.memory_info().rss - before < memory.GIB / 2
    monkeypatch.setattr("gemma_engine.system.cgroup.memory_left", lambda: 2 * memory.GIB)
    assert memory.available_memory() == pytest.approx(0, abs=memory.GIB / 100)


def test_a_reservation_ends_with_its_owner(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("gemma_engine.system.cgroup.memory_left", lambda: 1000)
    reservation = memory.Reservation(300)
    (memory._folder() / "of-a-killed-process.reserved").write_bytes(bytes(200))
    assert memory.available_memory() == 700
    reservation.resize(100)
    assert memory.available_memory() == 900
    del reservation
    assert (memory.available_memory(), list(memory._folder().iterdir())) == (1000, [])
