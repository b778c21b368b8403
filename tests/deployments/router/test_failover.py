import asyncio

import pytest

from deployments.router import replica_client, replica_set
from deployments.router.errors import CrashLoopError, UnavailableError
from gemma_engine.types import Request
from tests.deployments.router.clients import held_engine, names, request, run, tokens_of
from tests.fake_engine import FakeEngine, FakeReplica, fake_dispatcher, until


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
    monkeypatch.setattr(replica_client, "SILENCE_S", 0.5)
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


async def test_a_request_that_crashes_replicas_is_tried_alone_then_refused_and_the_others_finish():
    engines = [FakeEngine() for _ in range(4)]
    for engine in engines:
        engine.poison = 66
    async with fake_dispatcher(engines[0]) as (dispatcher, replicas):
        batch = [request("a"), request("poison", prompt=(2, 66)), request("b")]
        replies = asyncio.gather(*(run(dispatcher, one) for one in batch), return_exceptions=True)
        for number, engine in enumerate(engines[1:], 1):
            await until(lambda: not dispatcher.replicas.ready)
            replicas.append(FakeReplica(engine))
            dispatcher.replicas.add(str(number), replicas[-1])
            await until(lambda: replicas[-1].batches)
        a, poison, b = await replies
    assert a == b == [10, 11, 10, 11]
    assert isinstance(poison, CrashLoopError)
    assert [names(replica) for replica in replicas] == [
        [["a", "poison", "b"]],
        [["a.2", "poison.2", "b.2"]],
        [["a.3"], ["poison.3"]],
        [["b.3"]],
    ]
