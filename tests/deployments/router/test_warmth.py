"""The router goes by what the replicas' caches really hold."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from deployments.router.errors import QueueFullError
from deployments.router.warmth import REPORT_PERIOD_S
from gemma_engine import Engine
from gemma_engine.cache.prefix import marks_of
from gemma_engine.chat_prompt import encode_chat
from gemma_engine.images import Picture
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import IMAGE
from gemma_engine.types import Request
from tests.deployments.router.clients import held_engine, request, run
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.gemma_engine import running
from tests.pictures import blobs, saved
from tests.virtual_time import in_virtual_time

CHAT = request("chat", prompt=(7,) * 4050)


@in_virtual_time
async def test_a_chat_follows_its_prefix_to_wherever_it_is_now():
    engines = [FakeEngine(context=8192), FakeEngine(context=8192)]
    async with fake_dispatcher(*engines) as (dispatcher, _):
        await run(dispatcher, CHAT)
        # The first has evicted it, and another router has sent it to the second.
        engines[0].marks, engines[1].marks = set(), engines[0].marks
        await asyncio.sleep(2 * REPORT_PERIOD_S)
        await run(dispatcher, replace(CHAT, id="next turn"))
        assert [[each.id for each in engine.requests] for engine in engines] == [["chat"], ["next turn"]]


@in_virtual_time
async def test_a_prompt_that_is_still_being_read_stays_warm_but_only_for_its_own_key():
    engine = held_engine(context=8192)
    async with fake_dispatcher(engine) as (dispatcher, _):
        with dispatcher.submit([CHAT]):
            await until(lambda: engine.running)
            engine.marks = set()
            await asyncio.sleep(2 * REPORT_PERIOD_S)
            with dispatcher.submit([replace(CHAT, id="a"), replace(CHAT, id="b", prompt=(7,) * 300)]) as own:
                assert [job.queued_tokens for job in own.jobs] == [4050 - 3840, 300 - 256]
            with dispatcher.submit([replace(CHAT, id="c", cache_scope=b"another key")]) as other:
                assert other.jobs[0].queued_tokens == 4050


@in_virtual_time
async def test_the_queue_counts_work_by_what_is_not_cached():
    engine = held_engine(context=8192)
    async with fake_dispatcher(engine, max_batch=1, max_queue_tokens=1000) as (dispatcher, _):
        with ExitStack() as clients:
            clients.enter_context(dispatcher.submit([CHAT]))
            await until(lambda: engine.running)
            for name in "abc":
                clients.enter_context(dispatcher.submit([replace(CHAT, id=name)]))
            with pytest.raises(QueueFullError, match="1000 tokens"):
                await run(dispatcher, request("cold", prompt=(8,) * 400))
            clients.enter_context(dispatcher.submit([replace(CHAT, id="d")]))


@pytest.mark.parametrize("name", ["gemma-27b-like", "hybrid"])
def test_an_engine_reports_the_marks_that_a_router_works_out_until_it_evicts_them(
    name, seeing_model, hybrid_model
):
    engine = Engine.load(
        hybrid_model if name == "hybrid" else seeing_model(name), max_batch=1, max_context=800
    )
    pictures = [Picture(saved(blobs(0, 40, 30)), "low")] if engine.card.tower else []
    text = IMAGE * len(pictures) + "@" * 540
    tokens, spans, media = encode_chat(engine.card, [Message("user", text)], pictures, ChatOptions())
    first = Request("a", tokens, 1, spans=spans, media=media, cache_scope=b"key")
    running.run(engine, first)
    assert marks_of(first)[1] in engine.cached_marks() <= set(marks_of(first))
    for token in range(5):
        running.run(engine, Request("b", (token,) * 790, 1))
    assert not engine.cached_marks() & set(marks_of(first))
