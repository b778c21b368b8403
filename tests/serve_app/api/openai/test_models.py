import asyncio

import openai
import pytest

from tests.fake_engine import FakeEngine, FakeReplica, fake_dispatcher, until
from tests.serve_app.api.client import serving


@pytest.fixture
async def two_models():
    small, large = FakeEngine(), FakeEngine(context=512)
    small.say("s")
    large.say("L")
    async with (
        fake_dispatcher(small, name="small") as (first, _),
        fake_dispatcher(large, name="org/large") as (second, _),
        serving(first, second) as api,
    ):
        yield api


async def test_models_are_listed_and_found_even_with_a_slash(two_models):
    listed = [(model.id, model.max_model_len) async for model in two_models.openai.models.list()]
    assert listed == [("small", 256), ("org/large", 512)]
    assert (await two_models.openai.models.retrieve("org/large")).id == "org/large"
    assert (await two_models.get("/v1/models/org/large"))[1]["id"] == "org/large"


async def test_the_request_chooses_the_model(two_models):
    for model, text in [("small", "ss"), ("org/large", "LL")]:
        reply = await two_models.openai.completions.create(model=model, prompt="a", max_tokens=2)
        assert (reply.model, reply.choices[0].text) == (model, text)


async def test_an_unknown_or_missing_model_lists_the_names(two_models):
    with pytest.raises(openai.NotFoundError, match="small, org/large"):
        await two_models.openai.completions.create(model="gpt", prompt="a")
    status, reply = await two_models.post("/v1/completions", {"prompt": "a"})
    assert status == 400 and "small, org/large" in reply["error"]["message"]


async def test_health_counts_ready_replicas(api):
    assert await api.get("/health") == (200, {"status": "ok", "replicas": {"fake": 1}})


async def test_while_the_model_loads_nothing_is_healthy_and_a_request_waits():
    async with fake_dispatcher() as (dispatcher, _), serving(dispatcher) as api:
        reply = asyncio.create_task(api.ok("/v1/completions", {"prompt": "a", "max_tokens": 2}))
        await until(lambda: dispatcher.demand.requests)
        assert (await api.get("/health"))[0] == 503
        assert (await api.get("/v1/models"))[1]["data"][0]["id"] == "fake"
        dispatcher.replicas.add("0", replica := FakeReplica(FakeEngine()))
        assert (await reply)["choices"][0]["text"] == "aa"
        replica.thread.stop()
