import asyncio
from contextlib import ExitStack

import pytest

from deployments.router.errors import DeadlineError, QueueFullError, StalledReaderError
from tests.deployments.router.clients import held_engine, names, request, run, tokens_of
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.virtual_time import in_virtual_time


async def test_concurrent_prompts_reach_an_idle_replica_at_once_in_one_batch():
    async with fake_dispatcher(FakeEngine(), wait_s=3600) as (dispatcher, [replica]):
        replies = await asyncio.gather(*(run(dispatcher, request(name)) for name in "abc"))
        assert replies == [[10, 11, 10, 11]] * 3
        assert names(replica) == [["a", "b", "c"]]


@in_virtual_time
async def test_prompts_that_arrive_one_by_one_share_a_batch_while_the_replica_is_busy():
    async with fake_dispatcher(held_engine(), batch_size=3, wait_s=3600) as (dispatcher, [replica]):
        with ExitStack() as clients:
            for name in "abcd":
                clients.enter_context(dispatcher.submit([request(name)]))
                await asyncio.sleep(0.005)
            await until(lambda: len(replica.engine.running) == 4)
            assert names(replica) == [["a"], ["b", "c", "d"]]


async def test_a_late_short_request_finishes_before_an_earlier_long_one():
    engine = held_engine()
    async with fake_dispatcher(engine) as (dispatcher, _):
        long = asyncio.create_task(run(dispatcher, request("long", 200)))
        await until(lambda: "long" in engine.running)
        short = asyncio.create_task(run(dispatcher, request("short", 2)))
        await until(lambda: "short" in engine.running)
        engine.steps_left = 2
        assert await short == [10, 11]
        assert not long.done()
        engine.steps_left = 198
        assert await long == [10, 11] * 100


async def test_a_batch_goes_to_the_replica_with_the_fewest_outstanding_tokens():
    async with fake_dispatcher(held_engine(), held_engine()) as (dispatcher, replicas):
        with ExitStack() as clients:
            for name, max_tokens in [("a", 100), ("b", 10), ("c", 10), ("d", 90), ("e", 1)]:
                clients.enter_context(dispatcher.submit([request(name, max_tokens)]))
                await until(lambda name=name: any(name in replica.engine.running for replica in replicas))
            assert [list(replica.engine.running) for replica in replicas] == [["a", "e"], ["b", "c", "d"]]


async def test_a_burst_is_shared_among_idle_replicas():
    async with fake_dispatcher(FakeEngine(), FakeEngine()) as (dispatcher, replicas):
        await asyncio.gather(*(run(dispatcher, request(name)) for name in "abcde"))
        assert [names(replica) for replica in replicas] == [[["a", "c", "e"]], [["b", "d"]]]


async def test_the_queue_counts_requests_beyond_those_running():
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=2, max_queue=1) as (dispatcher, _):
        admitted = [asyncio.create_task(run(dispatcher, request(name))) for name in "abc"]
        with pytest.raises(QueueFullError):  # before any has been sent
            await asyncio.create_task(run(dispatcher, request("d")))
        await until(lambda: len(engine.running) == 2)
        with pytest.raises(QueueFullError):
            await run(dispatcher, request("e"))
        assert list(engine.running) == ["a", "b"]
        engine.steps_left = 8
        assert await asyncio.gather(*admitted) == [[10, 11, 10, 11]] * 3


async def test_leaving_stops_a_queued_or_running_request_and_spares_its_batch():
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=2) as (dispatcher, _):
        leaves, stays, queued = (asyncio.create_task(run(dispatcher, request(name))) for name in "abc")
        await until(lambda: len(engine.running) == 2)
        queued.cancel()
        leaves.cancel()
        await until(lambda: engine.aborted == ["a"])
        engine.steps_left = 4
        assert await stays == [10, 11, 10, 11]
        assert [request.id for request in engine.requests] == ["a", "b"]


async def test_the_stream_is_open_only_while_there_is_work():
    engine = held_engine()
    async with fake_dispatcher(engine) as (dispatcher, [replica]):
        with dispatcher.submit([request("a")]):
            await until(lambda: engine.running)
            assert replica.open_streams == 1
        await until(lambda: engine.aborted == ["a"] and replica.open_streams == 0)
        engine.steps_left = 4
        assert await run(dispatcher, request("b")) == [10, 11, 10, 11]
        await until(lambda: replica.open_streams == 0)


async def test_a_removed_replica_finishes_its_work_and_gets_no_more():
    old, new = held_engine(), FakeEngine()
    async with fake_dispatcher(old, new) as (dispatcher, _):
        running = asyncio.create_task(run(dispatcher, request("a")))
        await until(lambda: old.running)
        dispatcher.replicas.remove("0")
        await asyncio.gather(run(dispatcher, request("b", 200)), run(dispatcher, request("c")))
        old.steps_left = 4
        assert await running == [10, 11, 10, 11]
        assert [request.id for request in old.requests] == ["a"]


async def test_a_prompt_follows_its_prefix_unless_that_replica_is_much_busier():
    prefix = tuple(range(200, 464))
    async with fake_dispatcher(held_engine(context=512), held_engine(context=512), wait_s=0) as (
        dispatcher,
        replicas,
    ):
        with ExitStack() as clients:
            clients.enter_context(dispatcher.submit([request("busy", 50)]))
            replicas[1].engine.steps_left = 4
            await run(dispatcher, request("first", prompt=prefix))
            for name in "bcdefgh":
                clients.enter_context(dispatcher.submit([request(name, 55, (*prefix, 7))]))
            await until(lambda: sum(len(replica.engine.running) for replica in replicas) == 8)
            # Each costs 9 + 55 where the prefix is known; the other replica starts 53 + 256 behind.
            assert list(replicas[1].engine.running)[:5] == list("bcdef")
            assert list(replicas[0].engine.running)[:2] == ["busy", "g"]


@pytest.mark.parametrize("flex", [False, True])
async def test_a_chat_takes_a_place_from_bulk_work_which_then_finishes_unchanged(flex):
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=4) as (dispatcher, _):
        with dispatcher.submit([request(f"bulk {i}", 10) for i in range(500)], flex=flex) as bulk:
            await until(lambda: len(engine.running) == 4)
            engine.steps_left = 3
            await until(lambda: all(len(job.generated) == 3 for job in bulk.jobs[:4]))
            chat = asyncio.create_task(run(dispatcher, request("chat", 2)))
            await until(lambda: "chat" in engine.running)
            ranks = {id: (sent.flex, sent.priority) for id, (sent, _) in engine.running.items()}
            assert ranks["chat"] < max(ranks.values())
            engine.steps_left = 2
            assert await chat == [10, 11]
            engine.steps_left = 10**6
            await until(lambda: all(len(job.generated) >= 10 for job in bulk.jobs))
            assert [job.generated for job in bulk.jobs] == [[10, 11] * 5] * 500


async def test_flex_requests_yield_to_plain_ones_and_have_a_queue_of_their_own():
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=1, max_queue=1) as (dispatcher, _):
        flexible = [asyncio.create_task(run(dispatcher, request(name), flex=True)) for name in "ab"]
        await until(lambda: engine.running)
        with pytest.raises(QueueFullError):
            await run(dispatcher, request("c"), flex=True)
        plain = asyncio.create_task(run(dispatcher, request("plain")))
        await until(lambda: "plain" in engine.running)
        engine.steps_left = 12
        assert await asyncio.gather(plain, *flexible) == [[10, 11, 10, 11]] * 3
        assert [sent.id for sent in engine.requests] == ["a", "plain", "a.2", "b"]


async def test_the_queue_is_bounded_in_tokens_but_admits_any_one_request():
    async with fake_dispatcher(FakeEngine(), max_queue_tokens=100) as (dispatcher, _):
        with dispatcher.submit([request("long", prompt=(7,) * 200)]) as ticket:
            with pytest.raises(QueueFullError, match="100 tokens"):
                await run(dispatcher, request("next"))
            assert await tokens_of(ticket) == [7] * 4


@in_virtual_time
async def test_the_deadline_stops_running_and_waiting_work():
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=1, request_timeout_s=0.2) as (dispatcher, _):
        with dispatcher.submit([request("a"), request("b")]) as ticket:
            await until(lambda: engine.aborted == ["a"])  # although nobody has read the ticket
            assert not dispatcher.batcher
            with pytest.raises(DeadlineError, match=r"0\.2 s"):
                await ticket.receive()


@in_virtual_time
async def test_a_deadline_that_passes_with_no_replica_says_so():
    async with fake_dispatcher(FakeEngine(), request_timeout_s=5) as (dispatcher, _):
        dispatcher.replicas.remove("0")
        with pytest.raises(DeadlineError, match="5 s: fake has no replica that is ready"):
            await run(dispatcher, request("a"))


@in_virtual_time
async def test_a_reader_that_stalls_loses_its_request(monkeypatch):
    monkeypatch.setattr("deployments.router.dispatcher.MOST_UNTAKEN_TOKENS", 20)
    engine = FakeEngine()
    async with fake_dispatcher(engine) as (dispatcher, _):
        assert len(await run(dispatcher, request("reads", 100))) == 100
        with dispatcher.submit([request("stalls", 250)]) as ticket:
            await until(lambda: engine.aborted == ["stalls"])
            assert len(ticket.jobs[0].generated) == 21
            with pytest.raises(StalledReaderError):
                await tokens_of(ticket)
