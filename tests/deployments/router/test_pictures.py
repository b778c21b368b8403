"""How pictures reach a replica, and how much of them it is sent."""

import asyncio
import pickle
from contextlib import ExitStack

from gemma_engine.types import Request, Span, View
from tests.deployments.router.clients import client_of, held_engine, request, run, slowed, tokens_of
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.virtual_time import in_virtual_time

MIB = 1 << 20


def pictured(name, *pictures, size=MIB, n=1):
    media = {bytes([each]): View((1, 1), bytes([each]) * size) for each in pictures}
    spans = tuple(Span(1, 2, digest) for digest in media)
    prompt = (2, 10, 11)
    return [Request(f"{name} {number}", prompt, 4, spans=spans, media=media) for number in range(n)]


@in_virtual_time
async def test_a_picture_travels_once_for_all_the_sequences_that_name_it_and_goes_with_the_last():
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=256) as (dispatcher, [replica]):
        with dispatcher.submit([request("keeps the stream open")]):
            with dispatcher.submit(pictured("a", 1, 2, 3, n=128)), dispatcher.submit(pictured("b", 3, 4)):
                await until(lambda: len(engine.running) == 130)
            await until(lambda: not any(replica.thread._parcels.values()))
    assert sorted(digest[0] for parcel in replica.uploads for digest in parcel) == [1, 2, 3, 4]
    assert len(pickle.dumps(replica.batches)) < MIB
    for sent in engine.requests[1:]:
        assert [view.pixels[:1] for view in sent.media.values()] == [span.digest for span in sent.spans]


@in_virtual_time
async def test_a_replica_is_sent_no_more_than_its_plan_holds_and_small_jobs_still_get_in():
    engine = held_engine()  # with 64 MiB for requests, of which one key's large ones may take 36
    async with fake_dispatcher(engine) as (dispatcher, _):
        with ExitStack() as clients:
            submissions = (dispatcher.submit(pictured(each, each, size=5 * MIB)) for each in range(20))
            tickets = list(map(clients.enter_context, submissions))
            await asyncio.sleep(1)
            assert len(engine.running) == 7
            clients.enter_context(dispatcher.submit([request("text")]))
            clients.enter_context(dispatcher.submit(pictured("other", 99, size=5 * MIB), client_of("other")))
            await until(lambda: len(engine.running) == 9)
            engine.steps_left = 10**6
            assert [await tokens_of(ticket) for ticket in tickets] == [[10, 11, 10, 11]] * 20


@in_virtual_time
async def test_text_and_a_small_picture_pass_a_long_upload():
    engine = FakeEngine()
    async with fake_dispatcher(engine) as (dispatcher, [replica]):
        replica.upload = slowed(replica.upload, 1)
        with dispatcher.submit(pictured("large", *range(10))) as large:
            await asyncio.sleep(0.5)
            await run(dispatcher, request("text"))
            assert not replica.uploads
            await run(dispatcher, *pictured("small", 99))
            assert len(replica.uploads) <= 3
            assert await tokens_of(large) == [10, 11, 10, 11]


@in_virtual_time
async def test_compiled_grammars_count_against_the_same_memory():
    engine = held_engine()
    grammar = "x" * (MIB // 8)  # at 48 bytes a character, six fill the 36 MiB
    choices = [Request(str(number), (2, 10), 4, grammar=grammar) for number in range(20)]
    async with fake_dispatcher(engine) as (dispatcher, _):
        with dispatcher.submit(choices):
            await asyncio.sleep(1)
            assert len(engine.running) == 5  # their prompts leave no room for the sixth
