"""A change of the lineup touches only what changed, and fails no request."""

import asyncio
import random
from contextlib import suppress

import pytest

from tests.deployments.supervisor.clients import ask, begin, traffic
from tests.simulated_service import generation, simulated_service
from tests.virtual_time import in_virtual_time

STAYS = generation("stays")


async def names(api):
    return [model["id"] for model in (await api.get("/v1/models"))[1]["data"]]


@in_virtual_time
async def test_a_model_is_added_replaced_and_removed_beside_one_that_stays():
    async with simulated_service(STAYS, routers=2) as service, traffic(service, "stays"):
        service.deploy(STAYS, generation("m-1"))
        await asyncio.sleep(1)
        assert await names(service.api) == ["stays"]  # until it can answer
        await service.until(lambda: service.supervisor.has_settled)
        assert await names(service.apis[1]) == ["stays", "m"]

        begun = await begin(service, "m")
        async with traffic(service, "m") as seen:
            assert await service.change(STAYS, generation("m-2")) is None
        assert (list(seen["m"]), begun.done()) == (["m-1", "m-2"], False)
        assert await begun == "m-1"

        begun = await begin(service, "m")
        await service.change(STAYS)
        assert (await service.api.post("/v1/completions", {"model": "m", "prompt": "a"}))[0] == 404
        assert await begun == "m-2"
        await service.until(lambda: service.free == 99)
        assert service.started == ["stays", "m-1", "m-2"]
        await service.until(
            lambda: all(list(each.roster.dispatchers) == ["stays"] for each in service.fleets)
        )


@in_virtual_time
async def test_an_adapter_is_added_replaced_and_removed_on_replicas_that_keep_running():
    def base(**adapters):
        return generation("base", replicas=2, adapters=adapters)

    async with simulated_service(base(), routers=2) as service, traffic(service, "base"):
        await service.change(base(legal="first"))
        begun = await begin(service, "legal")
        async with traffic(service, "legal") as seen:
            await service.change(base(legal="second"))
        assert list(seen["legal"]) == ["first", "second"]
        assert set(service.engine("base").card.adapters) == {"first", "second"}
        assert await begun == "first"
        await service.until(lambda: set(service.engine("base").card.adapters) == {"second"})
        await service.change(base())
        await service.until(lambda: not service.engine("base").card.adapters)
        assert service.started == ["base"] * 2


@in_virtual_time
async def test_a_stream_of_a_replaced_adapter_resumes_with_the_one_that_it_began_with():
    first, second = (
        generation("base", replicas=2, adapters={"legal": place}) for place in ("first", "second")
    )
    async with simulated_service(first) as service:
        begun = await begin(service, "legal")
        await service.change(second)
        next(each for each in service.replicas["base"].values() if each.engine.busy).die()
        assert await begun == "first"


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        ([generation("m-broken"), generation("new")], "m: the weights are damaged"),
        ([generation("m-1", adapters={"a": "damaged"}), generation("new")], "m: the adapter is damaged"),
        ([generation("m-1"), generation("new", memory=10)], "do not fit"),
        ([generation("m-1", replicas=11)], "do not fit"),
        ([generation("m-1"), generation("new", memory=10, on_demand=True)], "do not fit"),
    ],
)
@in_virtual_time
async def test_a_change_that_cannot_be_made_whole_is_not_made_at_all(wanted, reason):
    async with simulated_service(generation("m-1"), memory=10) as service, traffic(service, "m") as seen:
        assert reason in await service.change(*wanted, max_queue=7)
        await service.until(lambda: service.free == 9)
        assert await names(service.api) == ["m"]
        assert service.fleets[0].roster.settings.max_queue == 4096
        assert reason in (await service.api.get("/admin/status"))[1]["refusal"]

        assert await service.change(generation("m-1"), max_queue=7) is None
        assert service.fleets[0].roster.settings.max_queue == 7
    assert (list(seen["m"]), service.started.count("m-1")) == (["m-1"], 1)


@pytest.mark.parametrize(("replicas", "memory", "fewest"), [(2, 4, 2), (4, 4, 2), (1, 1, 0)])
@in_virtual_time
async def test_a_replacement_keeps_as_many_replicas_serving_as_there_is_room_for(replicas, memory, fewest):
    old, new = (generation(id, replicas=replicas) for id in ("m-1", "m-2"))
    async with simulated_service(old, memory=memory) as service, traffic(service, "m") as seen:
        service.deploy(new)
        counts = []
        while service.running() != {"m-2": replicas}:
            counts.append(len(service.fleets[0].roster.routed["m"].replicas.ready))
            await asyncio.sleep(0.05)
    assert (list(seen["m"]), min(counts)) == (["m-1", "m-2"], fewest)


@in_virtual_time
async def test_if_a_model_that_took_anothers_room_fails_the_other_comes_back_and_answers_those_who_waited():
    async with simulated_service(generation("m-1"), memory=1) as service:
        change = asyncio.create_task(service.change(generation("m-broken")))
        await asyncio.sleep(2)
        assert await ask(service.api, "m") == "m-1"
        assert (await change, service.started) == ("m: the weights are damaged", ["m-1", "m-broken", "m-1"])


@in_virtual_time
async def test_a_model_gives_memory_back_before_another_starts_and_regains_it_if_that_fails():
    async with simulated_service(STAYS) as service:
        change = asyncio.create_task(
            service.change(generation("stays", memory_cap=5), generation("m-broken"))
        )
        await asyncio.sleep(1.5)
        assert service.engine("stays").memory_cap == 5
        await change
        await service.until(lambda: service.engine("stays").memory_cap is None)


@in_virtual_time
async def test_a_router_that_lags_holds_a_change_up_until_it_is_taken_for_dead():
    async with simulated_service(generation("m-1"), routers=2) as service:
        service.silent.add(1)
        change = asyncio.create_task(service.change(generation("m-2")))
        await asyncio.sleep(8)
        assert [await ask(api, "m") for api in service.apis] == ["m-1", "m-1"]
        await change
        assert await ask(service.api, "m") == "m-2"
        await service.until(lambda: "m-1" not in service.running())
        stranded = asyncio.create_task(service.apis[1].post("/v1/completions", {"prompt": "a"}))
        await asyncio.sleep(1)
        service.silent.clear()
        assert (await stranded)[0] == 503
        assert await ask(service.apis[1], "m") == "m-2"


@pytest.mark.parametrize("seed", range(6))
@in_virtual_time
async def test_no_run_of_changes_and_new_supervisors_fails_a_request_or_leaves_anything_behind(seed):
    chance = random.Random(seed)

    def lineup():
        adapters = {"a": chance.choice(["first", "second", "third", "damaged"])}
        others = [generation(chance.choice(["x-1", "x-2", "x-broken"]), memory=2)] * chance.randrange(2)
        scaling = chance.choice([{"replicas": 1}, {"replicas": 2}])
        return generation(chance.choice(["m-1", "m-2"]), adapters=adapters, **scaling), *others

    last = generation("m-1", adapters={"a": "first"})
    async with simulated_service(last, memory=chance.choice([4, 20]), routers=2) as service:

        async def client(api, model):
            while True:
                await ask(api, model, chance.choice([2, 60]))

        with suppress(TimeoutError):
            async with asyncio.timeout(40), asyncio.TaskGroup() as group:
                for api, model in zip(service.apis, ("m", "a"), strict=True):
                    group.create_task(client(api, model))
                while True:
                    service.deploy(*lineup())
                    await asyncio.sleep(chance.uniform(0, 5))
                    if chance.random() < 0.3:
                        service.replace_supervisor()
        assert await service.change(last) is None
        await service.until(lambda: service.running() == {"m-1": 1})
        await service.until(lambda: list(service.engine("m-1").card.adapters) == ["first"])
