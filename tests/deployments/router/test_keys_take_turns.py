import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest

from deployments.router.accounts import Accounts, Key
from deployments.router.errors import QueueFullError, RateLimitError
from deployments.router.placement import TURN_TOKENS
from tests.deployments.router.clients import client_of, held_engine, request, run, slowed, tokens_of
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.virtual_time import in_virtual_time


def flood(clients, dispatcher, key_name, count, max_tokens=20):
    names = (f"{key_name} {number}" for number in range(count))
    submissions = (dispatcher.submit([request(name, max_tokens)], client_of(key_name)) for name in names)
    return list(map(clients.enter_context, submissions))


def places(engine):
    return Counter(sent.owner for sent, _ in engine.running.values())


@in_virtual_time
async def test_keys_get_equal_places_at_once_and_every_reply_is_unchanged():
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=8) as (dispatcher, _):
        with ExitStack() as clients:
            tickets = flood(clients, dispatcher, "first", 256)
            await until(lambda: places(engine) == {"first": 8})
            tickets += flood(clients, dispatcher, "second", 100)
            await until(lambda: places(engine) == {"first": 4, "second": 4})
            tickets += flood(clients, dispatcher, "third", 1)
            await until(lambda: places(engine)["third"] == 1)
            assert len(engine.aborted) == 5

            engine.steps_left = 10**6
            assert [await tokens_of(ticket) for ticket in tickets] == [[10, 11] * 10] * 357


@in_virtual_time
async def test_one_place_goes_to_the_key_that_has_had_least_work():
    engine = FakeEngine()
    async with fake_dispatcher(engine, max_batch=1) as (dispatcher, _):
        with ExitStack() as clients:
            flood(clients, dispatcher, "long", 10, max_tokens=97)
            flood(clients, dispatcher, "short", 100, max_tokens=7)
            await until(lambda: len(engine.requests) == 33)
    assert Counter(sent.owner for sent in engine.requests[:33]) == {"long": 3, "short": 30}


@in_virtual_time
async def test_an_endless_reply_gives_up_the_only_place_after_its_turn():
    engine = FakeEngine(context=4096)
    async with fake_dispatcher(engine, max_batch=1) as (dispatcher, _):
        with dispatcher.submit([request("endless", 4000)], client_of("first")) as endless:
            await until(lambda: engine.running)
            assert await run(dispatcher, request("short"), client=client_of("second")) == [10, 11, 10, 11]
            assert TURN_TOKENS <= len(endless.jobs[0].generated) < TURN_TOKENS + 20
            assert await tokens_of(endless) == [10, 11] * 2000


@pytest.mark.parametrize("bound", [{"max_queue": 10}, {"max_queue_tokens": 30}])
@in_virtual_time
async def test_a_full_queue_refuses_only_the_keys_that_have_their_share_of_it(bound):
    engine = held_engine()
    async with fake_dispatcher(engine, max_batch=1, **bound) as (dispatcher, _):
        with ExitStack() as clients:
            flood(clients, dispatcher, "running", 1)
            await until(lambda: engine.running)
            for key_name, share in (("first", 10), ("second", 5)):
                flood(clients, dispatcher, key_name, share)
                with pytest.raises(QueueFullError):
                    flood(clients, dispatcher, key_name, 1)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_debt_of_tokens_drains_at_the_keys_rate():
    clock = Clock()
    account = Accounts(clock).of(Key("team", tokens_per_minute=600))
    clock.now = 3600  # which earns it nothing
    account.charge(599)
    account.check_tokens()
    account.charge(306)
    with pytest.raises(RateLimitError) as refusal:
        account.check_tokens()
    assert refusal.value.retry_after_s == 31  # 305 too many, at 10 a second
    clock.now += 30
    with pytest.raises(RateLimitError):
        account.check_tokens()
    clock.now += 1
    account.check_tokens()


def test_limits_hold_over_all_routers_and_a_dead_routers_requests_are_forgotten():
    clock = Clock()
    key = Key("team", max_requests=2, tokens_per_minute=600)
    first, second = Accounts(clock), Accounts(clock)
    first.of(key).requests = 2
    first.of(key).charge(400)
    for _ in range(2):  # tokens are told once
        second.hear("first", first.tell())
    second.of(key).check_tokens()
    second.of(key).charge(200)
    for check in (second.of(key).check_tokens, second.of(key).check_requests):
        with pytest.raises(RateLimitError):
            check()
    clock.now = 4
    second.of(key).check_requests()


def test_a_router_that_has_not_met_a_keys_new_limit_does_not_bring_the_old_one_back():
    idle, busy = Accounts(Clock()), Accounts(Clock())
    idle.of(Key("team", tokens_per_minute=10))
    account = busy.of(Key("team", tokens_per_minute=600))
    account.charge(100)
    busy.hear("idle", idle.tell())
    account.check_tokens()
    idle.hear("busy", busy.tell())
    assert list(idle.tell()) == [account.key]


@in_virtual_time
async def test_a_flow_of_shorter_prompts_over_a_slow_link_keeps_nobody_waiting():
    engine = held_engine()
    async with fake_dispatcher(engine) as (dispatcher, [replica]):
        replica.submit = slowed(replica.submit, 0.2)
        with ExitStack() as clients:
            for number in range(30):
                clients.enter_context(dispatcher.submit([request(str(number))], client_of("first")))
                if number == 5:
                    longer = request("longer", prompt=(2, *[10] * 40))
                    clients.enter_context(dispatcher.submit([longer], client_of("second")))
                await asyncio.sleep(0.02)
            assert "longer" in engine.running
        assert len(replica.batches) <= 5
