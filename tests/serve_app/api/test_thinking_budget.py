"""A real engine that would think for ever, since a bias makes it open a thought and never close one."""

import pytest

from gemma_engine import Engine
from tests.fake_engine import FakeEngine, fake_dispatcher
from tests.serve_app.api.client import serving
from tests.serve_app.api.families import gemma4_card

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=["gemma", "qwen"])
def engine(request, tiny_model, hybrid_model):
    model = tiny_model("gemma-e2b-like") if request.param == "gemma" else hybrid_model
    return Engine.load(model, max_batch=4, introspection=False)


async def said(api, engine, budget, **fields):
    """The reply as its tokens spell it. The model likes to open a thought, and then to say "a"."""
    tokenizer = engine.card.tokenizer
    syntax = tokenizer.thoughts
    bias = {tokenizer.special_id(syntax.open): 100, tokenizer.special_id(syntax.close): -100}
    bias |= {tokenizer.encode("a")[0]: 30}
    body = {"messages": HI, "reasoning_effort": "low", "thinking_token_budget": budget, "logit_bias": bias}
    body |= {"max_tokens": 30, "temperature": 0, "logprobs": True, "frequency_penalty": 0}
    (choice,) = (await api.ok(CHAT, body | fields))["choices"]
    return choice["message"], [each["token"] for each in choice["logprobs"]["content"]]


@pytest.mark.parametrize("budget", [0, 1, 7])
async def test_at_the_budget_the_thought_is_closed_and_the_answer_follows(api, engine, budget):
    syntax = engine.card.tokenizer.thoughts
    message, tokens = await said(api, engine, budget)
    end = tokens.index(syntax.close)
    prompt = (await api.ok("/v1/chat/render", {"messages": HI, "reasoning_effort": "low"}))["prompt"]
    opening = (
        0
        if prompt.endswith(syntax.open + syntax.label)
        else 1 + len(engine.card.tokenizer.encode(syntax.label))
    )
    newline = ["\n"] if opening or budget else []
    assert tokens[opening + budget : end + 1] == [*newline, syntax.close]
    assert message["content"] == "a" * (30 - end - 1)  # and no other thought opens


async def test_with_no_budget_it_thinks_to_the_end(api, engine):
    message, _ = await said(api, engine, -1)
    assert message["content"] == ""


async def test_a_grammar_takes_over_after_the_forced_end(api, engine):
    message, _ = await said(api, engine, 5, structured_outputs={"choice": ["yes"]})
    assert (message["reasoning_content"][-5:], message["content"]) == ("aaaaa", "yes")


@pytest.mark.parametrize(
    ("route", "fields", "budget"),
    [
        (CHAT, {}, 50),
        (CHAT, {"thinking_token_budget": 7}, 7),
        (CHAT, {"thinking_budget_tokens": 0}, 0),
        (CHAT, {"reasoning_budget_tokens": -1}, None),
        ("/v1/responses", {"thinking_token_budget": 7}, 7),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, 1024),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, 50),
        ("/api/chat", {"think": True, "options": {"num_predict": 1}}, 50),
        ("/v1/completions", {"prompt": "Hi"}, None),
    ],
)
async def test_each_name_for_it_and_the_operators_default(route, fields, budget):
    engine = FakeEngine()
    engine.card = gemma4_card()
    body = {"model": "fake", "messages": HI, "input": HI, "stream": False}
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, thinking_budget=50) as api:
        await api.ok(route, body | {"max_tokens": 1, "max_output_tokens": 1} | fields)
    assert engine.requests[0].thinking_budget == budget
