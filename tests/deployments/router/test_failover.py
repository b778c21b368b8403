import asyncio
from dataclasses import replace

import pytest

from deployments.router import channel, replica_set
from deployments.router.errors import CrashLoopError, UnavailableError
from gemma_engine.cache.layout import CacheLayout, GroupLayout
from gemma_engine.types import Guidance, KeyValueSpec, Request, Span, View
from tests.deployments.router.clients import held_engine, names, request, run, tokens_of
from tests.fake_engine import FakeEngine, FakeReplica, fake_dispatcher, until
from tests.virtual_time import in_virtual_time


async def run_a_little(engine, ticket, steps):
    await until(lambda: engine.running)
    engine.steps_left = steps
    await until(lambda: len(ticket.jobs[0].generated) == steps)


async def test_a_job_resumes_elsewhere_with_no_gap_or_repeat():
    doomed, healthy = held_engine(), FakeEngine()
    async with fake_dispatcher(doomed, healthy) as (dispatcher, _):
        with dispatcher.submit([Request("a", (2, 10, 11), 8, logprobs=0, prompt_logprobs=True)]) as ticket:
            await run_a_little(doomed, ticket, 3)
            doomed.crash = True
            assert await tokens_of(ticket) == [10, 11] * 4
    [resumed] = healthy.requests
    assert (resumed.generated, resumed.priority) == ((10, 11, 10), 0)


async def test_a_pair_of_sequences_goes_only_to_a_replica_whose_cache_holds_both():
    def with_pages(pages):
        return FakeEngine(cache=CacheLayout(256, (GroupLayout(KeyValueSpec(1, 32), 1, pages),)))

    small, large = with_pages(16), with_pages(32)
    guided = Request("a", (2, 10) * 70, 2, guidance=Guidance(2, (2, 11) * 70))  # nine pages each
    async with fake_dispatcher(small, large) as (dispatcher, _):
        await run(dispatcher, guided)
    assert (len(small.requests), len(large.requests)) == (0, 1)


async def test_resumed_work_waits_for_the_replacement_goes_first_and_is_never_refused():
    doomed = held_engine()
    async with fake_dispatcher(doomed, max_batch=1, max_queue=1) as (dispatcher, _):
        running, queued = (asyncio.create_task(run(dispatcher, request(name))) for name in "ab")
        await until(lambda: doomed.running)
        doomed.crash = True
        await until(lambda: len(dispatcher.batcher) == 2)
        replacement = FakeReplica(FakeEngine())
        dispatcher.replicas.add("1", replacement)
        assert await running == await queued == [10, 11, 10, 11]
        assert names(replacement) == [["a.2"], ["b"]]
        replacement.thread.stop()


async def test_a_replica_that_was_only_unreachable_is_used_again(monkeypatch):
    monkeypatch.setattr(replica_set, "RECONNECT_S", 0.01)
    async with fake_dispatcher(FakeEngine()) as (dispatcher, [replica]):
        replica.die()
        reply = asyncio.create_task(run(dispatcher, request("a")))
        await until(lambda: not dispatcher.replicas.ready)
        replica.revive()
        assert await reply == [10, 11, 10, 11]


async def test_a_silent_replica_is_given_up(monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_S", 0.5)
    async with fake_dispatcher(held_engine(), FakeEngine()) as (dispatcher, [_, healthy]):
        assert await run(dispatcher, request("a")) == [10, 11, 10, 11]
        assert names(healthy) == [["a.2"]]


@pytest.mark.parametrize("tokens_said", [0, 2])
async def test_only_an_equal_fingerprint_may_go_on_with_a_reply(tokens_said):
    doomed = held_engine()
    async with fake_dispatcher(doomed) as (dispatcher, _):
        with dispatcher.submit([request("a")]) as ticket:
            await run_a_little(doomed, ticket, tokens_said)
            doomed.crash = True
            dispatcher.replicas.add("1", other := FakeReplica(FakeEngine(fingerprint="other")))
            if tokens_said:
                with pytest.raises(UnavailableError, match="fingerprint"):
                    await tokens_of(ticket)
                assert not other.batches
            else:
                assert (await tokens_of(ticket), ticket.fingerprint) == ([10, 11, 10, 11], "other")
        other.thread.stop()


async def crash(dispatcher, replicas, successor):
    """Kill the only replica once it has been sent work, and start another."""
    await until(lambda: replicas[-1].engine.running or replicas[-1].dead)
    replicas[-1].engine.crash = True
    await until(lambda: not dispatcher.replicas.ready)
    replicas.append(FakeReplica(successor))
    dispatcher.replicas.add(str(len(replicas)), replicas[-1])
    await until(lambda: dispatcher.replicas.ready)


@pytest.mark.parametrize("place", range(3))
async def test_a_request_that_crashes_replicas_is_tried_alone_then_refused_and_the_others_finish(place):
    engines = [FakeEngine() for _ in range(4)]
    for engine in engines:
        engine.poison = 66
    async with fake_dispatcher(*engines, FakeEngine()) as (dispatcher, replicas):
        batch = [request("a", 20), request("b", 20)]
        batch.insert(place, request("poison", prompt=(2, 66, 66)))
        for replica in dispatcher.replicas.ready[1:]:  # so that they share every crash that they can
            dispatcher.replicas.remove(replica.id)
        await until(lambda: len(dispatcher.replicas.ready) == 1)
        replies = asyncio.gather(*(run(dispatcher, one) for one in batch), return_exceptions=True)
        for number in range(1, 5):
            await until(lambda: not dispatcher.replicas.ready)
            dispatcher.replicas.add(str(number), replicas[number])
            await until(lambda number=number: replicas[number].batches or replies.done())
        replies = await replies
    assert isinstance(replies.pop(place), CrashLoopError)
    assert replies == [[10, 11] * 10] * 2
    assert names(replicas[3])[-1] == ["poison.4"]


async def test_crashes_are_forgotten_once_a_reply_has_got_further():
    async with fake_dispatcher(held_engine()) as (dispatcher, replicas):
        with dispatcher.submit([request(name, 99) for name in "ab"]) as ticket:
            for kills in range(1, 6):
                await until(lambda: len(replicas[-1].engine.running) == 2)
                replicas[-1].engine.steps_left = 8
                await until(lambda kills=kills: all(len(job.generated) == 8 * kills for job in ticket.jobs))
                await crash(dispatcher, replicas, held_engine())


async def test_innocent_suspects_hold_up_no_new_work_and_soon_share_batches_again():
    async with fake_dispatcher(held_engine()) as (dispatcher, replicas):
        innocent = asyncio.gather(*(run(dispatcher, request(name, 100)) for name in "abcdefgh"))
        await crash(dispatcher, replicas, held_engine())
        await crash(dispatcher, replicas, engine := held_engine())
        new = asyncio.create_task(run(dispatcher, request("new", 1)))
        await until(lambda: set(engine.running) == {"a.3", "new"})
        for running in (3, 7, 8):  # each that is cleared makes way for two
            engine.steps_left = 8
            await until(lambda running=running: not engine.steps_left and len(engine.running) == running)
            assert await new == [10]
        engine.steps_left = 100
        assert await innocent == [[10, 11] * 50] * 8


async def test_three_kills_in_a_row_fail_nobody():
    async with fake_dispatcher(held_engine()) as (dispatcher, replicas):
        innocent = asyncio.gather(*(run(dispatcher, request(name, 100)) for name in "abcdefgh"))
        for successor in (held_engine(), held_engine(), FakeEngine()):
            await crash(dispatcher, replicas, successor)
        assert await innocent == [[10, 11] * 50] * 8


@pytest.mark.parametrize("call", ["submit", "upload"])
@in_virtual_time
async def test_a_call_that_comes_too_late_for_a_draining_replica_is_no_crash(call):
    old = held_engine()
    async with fake_dispatcher(old) as (dispatcher, [draining]):

        async def unanswered(*_):
            dispatcher.replicas.remove("0")
            dispatcher.replicas.add("1", FakeReplica(FakeEngine(fingerprint="other")))
            raise TimeoutError

        with dispatcher.submit([request("long", 8)]) as long:
            await run_a_little(old, long, 2)
            setattr(draining, call, unanswered)
            picture = {"spans": (Span(1, 2, b"a"),), "media": {b"a": View((1, 1), b"rgb")}}
            assert await run(dispatcher, replace(request("late"), **picture)) == [10, 11, 10, 11]
            old.steps_left = 6
            assert await tokens_of(long) == [10, 11] * 4
            assert long.jobs[0].attempts == 1


@in_virtual_time
async def test_of_two_routers_only_the_one_with_the_request_that_crashes_replicas_blames_it():
    async with fake_dispatcher() as (first, _), fake_dispatcher() as (second, _):
        replies = None
        for number in range(10):
            engine = FakeEngine()
            engine.poison = 66
            replica = FakeReplica(engine)
            for router in (first, second):
                router.replicas.add(str(number), replica)
            await until(lambda: first.replicas.card and second.replicas.card)
            replies = replies or asyncio.gather(
                run(first, request("innocent", 100)),
                run(second, request("poison", prompt=(2, 66))),
                return_exceptions=True,
            )
            await until(lambda replica=replica, replies=replies: replica.dead or replies.done())
        innocent, poison = await replies
    assert innocent == [10, 11] * 50
    assert isinstance(poison, CrashLoopError)
