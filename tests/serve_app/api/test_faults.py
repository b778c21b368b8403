"""What a client sees of dying replicas and of overload."""

import asyncio
import logging

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deployments.router.clients import request, run
from tests.fake_engine import EOS, FakeEngine, fake_dispatcher, fleet_of, until
from tests.serve_app.api.client import serving
from tests.virtual_time import in_virtual_time

TEXT = "a\U0001fae9 STOx STOP never"


@pytest.mark.parametrize("steps", range(1, 14))
async def test_the_text_is_the_same_wherever_the_replica_dies(steps):
    """Inside a character of four tokens, inside a false start of the stop string, and inside the true one."""
    doomed, healthy = FakeEngine(), FakeEngine()
    doomed.say(TEXT, EOS)
    healthy.say(TEXT, EOS)
    doomed.steps_left = steps
    async with fake_dispatcher(doomed, healthy) as (dispatcher, _), serving(dispatcher) as api:
        body = {"prompt": "x", "stop": "STOP", "max_tokens": 50, "stream_options": {"include_usage": True}}
        stream = asyncio.create_task(api.events("/v1/completions", body))
        await until(
            lambda: [len(job.generated) for job in dispatcher.replicas.ready[0].jobs.values()] == [steps]
        )
        doomed.crash = True
        *chunks, usage, done = await stream
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a\U0001fae9 STOx "
    assert (usage["usage"]["completion_tokens"], done) == (15, "[DONE]")
    assert len(healthy.requests[0].generated) == steps


async def test_a_request_that_crashes_replicas_gets_a_status_that_clients_do_not_retry():
    engines = [FakeEngine() for _ in range(5)]
    for engine in engines:
        engine.poison = 66
    async with fake_dispatcher(*engines) as (dispatcher, _), serving(dispatcher) as api:
        with pytest.raises(openai.UnprocessableEntityError, match="crashed four replicas"):
            await api.openai.with_options(max_retries=2).completions.create(model="fake", prompt=[2, 66])
        assert len(dispatcher.replicas.ready) == 1


@in_virtual_time
async def test_the_deadline_is_a_504_or_an_error_event(engine):
    engine.steps_left = 1
    async with fake_dispatcher(engine, request_timeout_s=0.3) as (dispatcher, _), serving(dispatcher) as api:
        first, last = await api.events("/v1/completions", {"prompt": "ab"})
        status, reply = await api.post("/v1/completions", {"prompt": "ab"})
    assert first["choices"][0]["text"] == "a"
    assert (status, reply["error"]["code"], last["error"]["code"]) == (504, *["deadline_exceeded"] * 2)


async def test_the_engine_is_told_of_flex(api, engine):
    for tier in ("default", "flex"):
        await api.ok("/v1/completions", {"prompt": "a", "service_tier": tier})
    assert [request.flex for request in engine.requests] == [False, True]


@pytest.mark.parametrize(("sent", "kept"), [("job-7", True), ("two words", False), ("x" * 200, False)])
async def test_the_request_id_is_in_the_header_and_the_log(api, caplog, monkeypatch, sent, kept):
    caplog.set_level(logging.INFO, "serve_app")
    async with api.http.post(
        "/v1/completions", json={"prompt": "a"}, headers={"x-request-id": sent}
    ) as reply:
        request_id = reply.headers["x-request-id"]
    assert (request_id == sent) == kept
    await until(lambda: f"request {request_id}: /v1/completions 200" in caplog.text)


def samples(text):
    return {
        (sample.name, *sorted(set(sample.labels.values()) - {"fake"})): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def routers_of(*dispatchers):
    """One that is taken out of the list has died."""

    async def run_on_routers(method, *arguments):
        return [method(router, *arguments) for router in routers]

    routers = [fleet_of(dispatcher, run_on_routers=run_on_routers) for dispatcher in dispatchers]
    return routers


async def scrape(router):
    return samples((await router.metrics()).decode())


async def test_no_counter_falls_when_a_replica_or_a_router_dies():
    engines = [FakeEngine(), FakeEngine()]
    engines[0].preemptions, engines[1].preemptions = 3, 4
    async with fake_dispatcher(engines[0]) as (first, _), fake_dispatcher(engines[1]) as (second, [replica]):
        second.replicas.remove("0")
        second.replicas.add("1", replica)
        await until(lambda: [each.id for each in second.replicas.ready] == ["1"])
        routers = routers_of(first, second)
        for dispatcher in (first, second):
            await run(dispatcher, request("a", 5))
        await scrape(routers[1])
        replica.die()
        assert (await scrape(routers[1]))["vllm:num_preemptions_total",] == 4
        del routers[1]
        found = await scrape(routers[0])
    assert (found["vllm:num_preemptions_total",], found["vllm:generation_tokens_total",]) == (7, 10)


async def test_metrics(engine):
    engine.cached_tokens = 2
    async with (
        fake_dispatcher(engine, max_batch=2, max_queue=1) as (dispatcher, _),
        serving(dispatcher) as api,
    ):
        await api.ok("/v1/completions", {"prompt": ["abc", "de"], "max_tokens": 5})
        engine.steps_left = 0
        held = asyncio.create_task(api.ok("/v1/completions", {"prompt": ["a"] * 5, "max_tokens": 1}))
        await until(lambda: len(engine.running) == 2)
        assert (await api.post("/v1/completions", {"prompt": "a"}))[0] == 429
        async with api.http.get("/metrics") as response:
            found = samples(await response.text())

        summed = await scrape(routers_of(dispatcher, dispatcher)[0])
        engine.steps_left = 10
        await held

    expected = {
        ("vllm:prompt_tokens_total",): 7,
        ("vllm:generation_tokens_total",): 10,
        ("vllm:prefix_cache_hits_total",): 4,
        ("vllm:request_success_total", "length"): 2,
        ("vllm:time_to_first_token_seconds_count",): 2,
        ("vllm:inter_token_latency_seconds_count",): 8,
        ("vllm:num_requests_waiting",): 3,
        ("gemma:router_batch_size_sum",): 4,
    }
    of_replicas = {("vllm:num_requests_running",): 2, ("vllm:kv_cache_usage_perc",): 0.002}
    assert found.items() >= (expected | of_replicas).items()
    assert found["gemma:refusals_total", "anonymous", "queue_full"] == 1
    assert summed.items() >= ({key: 2 * value for key, value in expected.items()} | of_replicas).items()
