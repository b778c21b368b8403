"""The date that chat templates tell the model."""

from datetime import date, timedelta

import pytest

from gemma_engine.text.template import JinjaFormat
from tests.fake_engine import TOKENIZER, FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving

DATED = JinjaFormat("{{ strftime_now('%F') }}|{% for m in messages %}{{ m.content }}{% endfor %}", {})
MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"model": "fake", "input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}


@pytest.fixture
def engine():
    return FakeEngine(tokenizer=TOKENIZER.with_format(DATED))


def told(prompt):
    return date.fromisoformat(TOKENIZER.decode(prompt).partition("|")[0])


@pytest.mark.parametrize("route", BODIES)
async def test_it_is_todays_unless_the_request_or_the_operator_pins_it(engine, route):
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher) as api,
        serving(dispatcher, today="2030-01-02") as pinned,
    ):
        before = date.today()
        await api.ok(route, BODIES[route])
        assert before <= told(engine.requests[0].prompt) <= date.today()
        await pinned.ok(route, BODIES[route])
        await pinned.ok(route, BODIES[route] | {"today": "1999-12-31"})
        assert (await pinned.get("/v1/models/fake"))[1]["today"] == "2030-01-02"
    assert [told(each.prompt) for each in engine.requests[1:]] == [date(2030, 1, 2), date(1999, 12, 31)]


@pytest.mark.parametrize("given", ["04/03/2026", "2026-02-30", 86400, ["2026-03-04"]])
async def test_what_is_not_a_date_is_refused(api, given):
    status, reply = await api.post("/v1/chat/completions", {"messages": MESSAGES, "today": given})
    assert (status, reply["error"]["param"]) == (400, "today")


async def test_midnight_changes_neither_a_resumed_reply_nor_its_negative_prompt(engine, monkeypatch):
    days = (date(2026, 12, 31) + timedelta(n) for n in range(99))

    class Racing(date):
        today = days.__next__

    for module in ("serve_app.api.core.dates", "gemma_engine.text.template"):
        monkeypatch.setattr(f"{module}.date", Racing)
    spare = FakeEngine(tokenizer=engine.card.tokenizer)
    engine.steps_left = spare.steps_left = 3
    async with fake_dispatcher(engine, spare) as (dispatcher, replicas), serving(dispatcher) as api:
        body = {"messages": MESSAGES, "max_tokens": 10, "guidance_scale": 2, "stream": True}
        async with api.http.post("/v1/chat/completions", json=body) as response:
            await until(lambda: 0 in (engine.steps_left, spare.steps_left))
            first, second = replicas if engine.requests else reversed(replicas)
            second.engine.steps_left = 99
            first.die()
            await response.read()
    prompts = [(each.prompt, each.guidance.negative_prompt) for each in engine.requests + spare.requests]
    assert [told(prompt) for pair in prompts for prompt in pair] == [date(2026, 12, 31)] * 4


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
async def test_llamas_templates_are_told_it(templates, name):
    engine = FakeEngine(tokenizer=TOKENIZER.with_format(JinjaFormat(templates[name], {"bos_token": ""})))
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        body = {"messages": MESSAGES, "today": "2026-03-04"}
        assert "Today Date: 04 Mar 2026\n" in (await api.ok("/v1/chat/render", body))["prompt"]
        own = body | {"chat_template_kwargs": {"date_string": "Monday"}}
        assert "Today Date: Monday\n" in (await api.ok("/v1/chat/render", own))["prompt"]
