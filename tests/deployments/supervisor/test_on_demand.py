"""Models that have a replica only while they are wanted."""

import asyncio
import json
from itertools import pairwise

import anthropic
import openai
import pytest

from tests.deployments.supervisor.clients import ask, begin, traffic
from tests.simulated_service import generation, simulated_service
from tests.virtual_time import in_virtual_time

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}


def on_demand(id, **fields):
    return generation(id, on_demand=True, **fields)


@in_virtual_time
async def test_it_wakes_at_a_request_and_sleeps_when_idle():
    async with simulated_service(on_demand("m", idle_s=5)) as service, traffic(service):
        api = service.api
        assert await api.get("/health") == (200, {"status": "ok", "replicas": {"m": 0}})
        assert [each["name"] for each in (await api.get("/api/tags"))[1]["models"]] == ["m:latest"]
        assert ((await api.get("/v1/models/m"))[0], (await api.get("/api/ps"))[1]) == (200, {"models": []})
        assert service.started == []
        for wakes in (1, 2):
            await ask(api, "m", tokens=200)  # for longer than it may be idle
            await asyncio.sleep(4)
            assert (service.running(), len(service.started)) == ({"m": 1}, wakes)
            await asyncio.sleep(3)
            assert service.running() == {}
        assert (await api.ok("/tokenize", {"prompt": "a"}))["count"] == 2
        assert len(service.started) == 2


@in_virtual_time
async def test_ollamas_request_to_load_wakes_it():
    async with simulated_service(on_demand("m")) as service:
        assert (await service.api.ok("/api/generate", {"model": "m", "keep_alive": 0}))[
            "done_reason"
        ] == "unload"
        assert service.started == []
        assert (await service.api.ok("/api/generate", {"model": "m"}))["done_reason"] == "load"
        [loaded] = (await service.api.get("/api/ps"))[1]["models"]
        assert not loaded["expires_at"].startswith("2999")


@in_virtual_time
async def test_the_model_that_has_been_idle_for_longest_makes_room():
    async with simulated_service(*map(on_demand, "abc"), memory=2) as service:
        for name, awake in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            assert await ask(service.api, name) == name
            assert "".join(sorted(service.running())) == awake
            await asyncio.sleep(2)


@in_virtual_time
async def test_a_busy_model_never_makes_room_and_a_waiting_one_holds_up_no_other():
    models = on_demand("a", memory=2), on_demand("b", memory=2), on_demand("small")
    async with simulated_service(*models, memory=3, routers=2) as service:
        busy = await begin(service, "a")
        waiting = asyncio.create_task(ask(service.apis[1], "b"))
        await asyncio.sleep(1)
        assert await ask(service.api, "small") == "small"
        await busy
        assert (service.started, waiting.done()) == (["a", "small"], False)
        assert await waiting == "b"
        assert service.engine("b").aborted == []


@pytest.mark.parametrize("has_run", [False, True])
@in_virtual_time
async def test_a_request_that_waits_for_room_until_its_deadline_is_told_so(caplog, has_run):
    caplog.set_level("INFO", "deployments.supervisor")
    async with simulated_service(*map(on_demand, ("busy", "m")), memory=1, request_timeout_s=8) as service:
        if has_run:
            await ask(service.api, "m")
        await ask(service.api, "busy")
        with service.fleets[0].roster.routed["busy"].demand.of(None):
            await asyncio.sleep(2)
            status, reply = await service.api.post("/v1/completions", {"model": "m", "prompt": "a"})
        assert (status, reply["error"]["message"]) == (
            504,
            "m could not wake within the limit of 8 s: the room that it needs is held by models in use",
        )
        assert caplog.messages.count("m waits for room, which is held by busy.") == 1
        assert await ask(service.api, "m") == "m"


@in_virtual_time
async def test_clients_of_three_models_with_room_for_one_are_all_answered():
    async with simulated_service(*map(on_demand, "abc"), memory=1, routers=2) as service:

        async def client(number):
            for name in ("abc" * 3)[number : number + 6]:
                assert await ask(service.apis[number % 2], name) == name

        await asyncio.gather(*map(client, range(3)))


@in_virtual_time
async def test_an_idle_model_makes_room_for_one_that_is_added():
    async with simulated_service(on_demand("a"), generation("b-1"), memory=2) as service:
        await ask(service.api, "a")
        async with traffic(service, "b"):
            assert await service.change(on_demand("a"), generation("b-2")) is None
        assert service.running() == {"b-2": 1}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
@in_virtual_time
async def test_a_stream_is_kept_alive_through_the_first_wake_and_later_ones(route):
    async with simulated_service(on_demand("m", idle_s=1), load_s=35) as service:
        clock = asyncio.get_running_loop().time
        for _ in range(2):
            times = [clock()]
            text = b""
            async with service.api.http.post(
                route, json=CHAT | {"options": {"num_predict": 2}} if "api" in route else CHAT
            ) as response:
                async for data in response.content.iter_any():
                    times.append(clock())
                    text += data
            assert times[-1] - times[0] > 35
            assert max(later - earlier for earlier, later in pairwise(times)) < 10.5
            if route == "/api/chat":
                assert [json.loads(line) for line in text.splitlines()][-1]["eval_count"] == 2
            else:
                assert text.endswith((b"[DONE]\n\n", b'"message_stop"}\n\n'))
            await service.until(lambda: not service.running())


@in_virtual_time
async def test_a_refusal_that_comes_after_the_stream_has_opened_reaches_the_official_clients():
    too_long = CHAT | {"messages": [{"role": "user", "content": "a" * 300}]}
    async with simulated_service(on_demand("m"), load_s=15) as service:

        async def read(create):
            return [event async for event in await create(**too_long)]

        async def read_lines():
            async with service.api.http.post("/api/chat", json=too_long | {"truncate": False}) as response:
                return response.status, json.loads(await response.read())

        async with service.api.anthropic() as claude:
            replies = (
                read(service.api.openai.chat.completions.create),
                read(claude.messages.create),
                read_lines(),
            )
            first, second, (status, third) = await asyncio.gather(*replies, return_exceptions=True)
    assert type(first) is openai.APIError and first.code == "context_length_exceeded"
    assert isinstance(second, anthropic.APIStatusError) and "prompt is too long" in str(second)
    assert status == 200 and "context" in third["error"]


@in_virtual_time
async def test_a_model_that_cannot_wake_refuses_its_requests_and_is_tried_again_later():
    async with simulated_service(on_demand("m-broken"), on_demand("other"), memory=1) as service:
        for tries in (1, 1, 2):
            await asyncio.sleep(12 * (tries - 1))
            status, reply = await service.api.post("/v1/completions", {"model": "m", "prompt": "a"})
            assert (status, service.started.count("m-broken")) == (503, tries)
            assert "could not be loaded" in reply["error"]["message"] and "damaged" not in str(reply)
        [model, _] = (await service.api.get("/admin/status"))[1]["models"]
        assert (model["state"], model["fault"]) == ("failed", "the weights are damaged")
        assert (await service.api.get("/health"))[0] == 200
        assert await ask(service.api, "other") == "other"


@in_virtual_time
async def test_requests_that_wait_for_a_model_count_against_its_queue():
    async with simulated_service(on_demand("m", max_batch=1), max_queue=1) as service:
        body = {"prompt": "a", "max_tokens": 1}
        replies = await asyncio.gather(*(service.api.post("/v1/completions", body) for _ in range(4)))
        assert sorted(status for status, _ in replies) == [200, 200, 429, 429]


@in_virtual_time
async def test_a_model_with_no_queue_can_still_be_woken():
    async with simulated_service(on_demand("m"), max_queue=0) as service:
        assert await ask(service.api, "m") == "m"
