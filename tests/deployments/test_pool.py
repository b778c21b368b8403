import asyncio
from contextlib import ExitStack

import pytest

from deployments.router import pool as pool_module
from deployments.router.jobs import QueueFullError, UnavailableError
from gemma_engine.spec import Request
from tests.fake_engine import FakeEngine, FakeReplica, fake_pool, until


def request(name, max_tokens=4):
    return Request(name, (2, 10, 11), max_tokens)


def held_engine():
    engine = FakeEngine()
    engine.steps_left = 0
    return engine


def names(replica):
    return [[request.id for request in batch] for batch in replica.batches]


async def tokens_of(ticket):
    tokens = []
    async with asyncio.timeout(20):
        while True:
            for _, event in await ticket.receive():
                tokens += event.tokens
                if event.finish_reason:
                    return tokens


async def run(pool, request):
    with pool.submit([request]) as ticket:
        return await tokens_of(ticket)


async def test_concurrent_prompts_reach_an_idle_replica_at_once_in_one_batch():
    async with fake_pool(FakeEngine(), wait_s=3600) as (pool, [replica]):
        replies = await asyncio.gather(*(run(pool, request(name)) for name in "abc"))
        assert replies == [[10, 11, 10, 11]] * 3
        assert names(replica) == [["a", "b", "c"]]


async def test_prompts_that_arrive_one_by_one_share_a_batch_while_the_replica_is_busy():
    async with fake_pool(held_engine(), batch_size=3, wait_s=3600) as (pool, [replica]):
        with ExitStack() as clients:
            for name in "abcd":
                clients.enter_context(pool.submit([request(name)]))
                await asyncio.sleep(0.005)
            await until(lambda: len(replica.engine.running) == 4)
            assert names(replica) == [["a"], ["b", "c", "d"]]


async def test_a_late_short_request_finishes_before_an_earlier_long_one():
    engine = held_engine()
    async with fake_pool(engine) as (pool, _):
        long = asyncio.create_task(run(pool, request("long", 200)))
        await until(lambda: "long" in engine.running)
        short = asyncio.create_task(run(pool, request("short", 2)))
        await until(lambda: "short" in engine.running)
        engine.steps_left = 2
        assert await short == [10, 11]
        assert not long.done()
        engine.steps_left = 198
        assert await long == [10, 11] * 100


async def test_a_batch_goes_to_the_replica_with_the_fewest_outstanding_tokens():
    async with fake_pool(held_engine(), held_engine()) as (pool, replicas):
        with ExitStack() as clients:
            for name, max_tokens in [("a", 100), ("b", 10), ("c", 10), ("d", 90), ("e", 1)]:
                clients.enter_context(pool.submit([request(name, max_tokens)]))
                await until(lambda name=name: any(name in replica.engine.running for replica in replicas))
            assert [list(replica.engine.running) for replica in replicas] == [["a", "e"], ["b", "c", "d"]]


async def test_a_burst_is_shared_among_idle_replicas():
    async with fake_pool(FakeEngine(), FakeEngine()) as (pool, replicas):
        await asyncio.gather(*(run(pool, request(name)) for name in "abcde"))
        assert [names(replica) for replica in replicas] == [[["a", "b", "c"]], [["d", "e"]]]


async def test_the_queue_counts_requests_beyond_those_running():
    engine = held_engine()
    async with fake_pool(engine, max_batch=2, max_queue=1) as (pool, _):
        admitted = [asyncio.create_task(run(pool, request(name))) for name in "abc"]
        with pytest.raises(QueueFullError):  # before any has been sent
            await asyncio.create_task(run(pool, request("d")))
        await until(lambda: len(engine.running) == 2)
        with pytest.raises(QueueFullError):
            await run(pool, request("e"))
        assert list(engine.running) == ["a", "b"]
        engine.steps_left = 8
        assert await asyncio.gather(*admitted) == [[10, 11, 10, 11]] * 3


async def test_leaving_stops_a_queued_or_running_request_and_spares_its_batch():
    engine = held_engine()
    async with fake_pool(engine, max_batch=2) as (pool, _):
        leaves, stays, queued = (asyncio.create_task(run(pool, request(name))) for name in "abc")
        await until(lambda: len(engine.running) == 2)
        queued.cancel()
        leaves.cancel()
        await until(lambda: engine.aborted == ["a"])
        engine.steps_left = 4
        assert await stays == [10, 11, 10, 11]
        assert [request.id for request in engine.requests] == ["a", "b"]


async def test_the_stream_is_open_only_while_there_is_work():
    engine = held_engine()
    async with fake_pool(engine) as (pool, [replica]):
        with pool.submit([request("a")]):
            await until(lambda: engine.running)
            assert replica.open_streams == 1
        await until(lambda: engine.aborted == ["a"] and replica.open_streams == 0)
        engine.steps_left = 4
        assert await run(pool, request("b")) == [10, 11, 10, 11]
        await until(lambda: replica.open_streams == 0)


async def test_a_failed_step_fails_that_replicas_requests_only():
    doomed, healthy = held_engine(), held_engine()
    async with fake_pool(doomed, healthy) as (pool, _):
        lost, safe = (asyncio.create_task(run(pool, request(name))) for name in "ab")
        await until(lambda: doomed.running and healthy.running)
        doomed.crash = True
        with pytest.raises(UnavailableError, match="lost"):
            await lost
        assert pool.ready_replicas == 1
        healthy.steps_left = 100
        assert await safe == await run(pool, request("c")) == [10, 11, 10, 11]


async def test_requests_wait_for_a_replacement_replica():
    async with fake_pool(FakeEngine()) as (pool, _):
        pool.remove_replica("0")
        await until(lambda: pool.ready_replicas == 0)
        waiting = asyncio.create_task(run(pool, request("a")))
        await asyncio.sleep(0.01)
        assert not waiting.done()
        replacement = FakeReplica(FakeEngine())
        pool.add_replica("1", replacement)
        assert await waiting == [10, 11, 10, 11]
        replacement.thread.stop()


async def test_a_replica_that_was_only_unreachable_is_used_again(monkeypatch):
    monkeypatch.setattr(pool_module, "RECONNECT_S", 0.01)
    async with fake_pool(FakeEngine()) as (pool, [replica]):
        replica.die()
        with pytest.raises(UnavailableError):
            await run(pool, request("a"))
        replica.revive()
        assert await run(pool, request("b")) == [10, 11, 10, 11]


async def test_a_removed_replica_finishes_its_work_and_gets_no_more():
    old, new = held_engine(), FakeEngine()
    async with fake_pool(old, new) as (pool, _):
        running = asyncio.create_task(run(pool, request("a")))
        await until(lambda: old.running)
        pool.remove_replica("0")
        await asyncio.gather(run(pool, request("b", 200)), run(pool, request("c")))
        old.steps_left = 4
        assert await running == [10, 11, 10, 11]
        assert [request.id for request in old.requests] == ["a"]
