"""An adapter is a model of its own to clients, and its base's replicas run it."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from deployments.settings import Settings
from gemma_engine.types import Defaults, Sampling
from serve_app.cli import main
from tests.fake_engine import CARD, FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving


def engine_with(fingerprint):
    card = replace(
        CARD, adapter="legal", fingerprint=fingerprint, defaults=Defaults(Sampling(temperature=0.1))
    )
    return FakeEngine(adapters={"legal": card})


async def test_an_adapter_is_listed_and_chosen_as_a_model():
    engine = engine_with("legal-1")
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        listed = (await api.openai.models.list()).data
        assert [(each.id, each.model_extra.get("parent")) for each in listed] == [
            ("fake", None),
            ("legal", "fake"),
        ]
        replies = [
            await api.ok("/v1/completions", {"prompt": "Hi"} | named) for named in ({"model": "legal"}, {})
        ]
        assert [(each["model"], each["system_fingerprint"]) for each in replies] == [
            ("legal", "legal-1"),
            ("fake", "fake-1"),
        ]
        assert [(each.adapter, each.sampling.temperature) for each in engine.requests] == [
            ("legal", 0.1),
            (None, 0.7),
        ]
        status, refusal = await api.post("/v1/completions", {"prompt": "Hi", "model": "medical"})
        assert (status, refusal["error"]["message"].endswith("fake, legal")) == (404, True)


@pytest.mark.parametrize(("model", "status"), [("fake", 200), ("legal", 503)])
async def test_a_reply_resumes_only_where_its_own_adapter_is_the_same(model, status):
    first, retrained = engine_with("legal-1"), engine_with("legal-2")
    first.steps_left = 2
    async with fake_dispatcher(first) as (dispatcher, replicas), serving(dispatcher) as api:
        reply = asyncio.create_task(api.post("/v1/completions", {"prompt": "Hi", "model": model}))
        await until(lambda: any(job.generated for job in dispatcher.replicas.ready[0].jobs.values()))
        async with fake_dispatcher(retrained) as (_, (other,)):
            dispatcher.replicas.add("other", other)
            replicas[0].die()
            assert (await reply)[0] == status


def test_an_adapter_needs_a_name_of_its_own(capsys):
    with pytest.raises(ValueError, match="2 models are called 'b'"):
        Settings(models=[{"model": "a", "adapters": {"b": "path"}}, {"model": "b"}])
    for flags, message in {
        "--adapter a=x --adapter models/a.gguf": "two are called 'a'",
        "--adapter a=": "is not NAME=PATH",
        "--model m --adapter m=x": "2 models are called 'm'",
    }.items():
        with suppress(SystemExit):
            main(["serve", *flags.split()])
        assert message in capsys.readouterr().err
