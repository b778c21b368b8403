"""LiteLLM, which many firms put in front of their models, through each provider that fits this service."""

import asyncio
import json

import pytest

from serve_app.api.core.conversation.turns import STRAY_RESULT
from tests.fake_engine import FakeEngine
from tests.serve_app.api.families import gemma4_card
from tests.serve_app.api.test_agents import FRUIT, HI, PEARS, PLUMS, RESULTS, prompts, say

PROVIDERS = {"openai": "/v1", "hosted_vllm": "/v1", "anthropic": "", "ollama_chat": ""}


@pytest.fixture
def litellm(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it would download these two
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    import litellm

    litellm.telemetry = False
    return litellm


@pytest.fixture
def engine():
    engine = FakeEngine(step_s=0.0005)
    engine.card = gemma4_card()
    return engine


def address(api, provider, monkeypatch):
    monkeypatch.setenv("OLLAMA_API_BASE", api.url)  # where it asks what a model can do
    return {
        "model": f"{provider}/fake",
        "api_base": api.url + PROVIDERS[provider],
        "api_key": "none",
        "max_retries": 0,
        "timeout": 60,
    }


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_streamed_tool_loop(litellm, api, engine, provider, monkeypatch):
    def ask(messages):
        tools = [{"type": "function", "function": {"name": "price", "parameters": FRUIT}}]
        stream = litellm.completion(
            messages=messages, tools=tools, stream=True, **address(api, provider, monkeypatch)
        )
        return litellm.stream_chunk_builder(list(stream)).choices[0]

    say(engine, PEARS + PLUMS)
    calls = (first := await asyncio.to_thread(ask, HI)).message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"fruit": "pears"}, {"fruit": "plums"}]
    say(engine, "99 in all.")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, ("17", "82"), strict=True)
    ]
    second = await asyncio.to_thread(ask, [*HI, first.message.model_dump(), *results])
    assert (second.message.content, second.finish_reason) == ("99 in all.", "stop")
    if provider == "ollama_chat":  # which sends the results without their calls
        assert f"{STRAY_RESULT}17<turn|>\n<|turn>user\n{STRAY_RESULT}82<turn|>" in prompts(engine)[1]
    else:
        assert prompts(engine)[1] == prompts(engine)[0] + PEARS + PLUMS + RESULTS


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
async def test_an_overflow_raises_its_own_error(litellm, api, provider, monkeypatch):
    with pytest.raises(litellm.ContextWindowExceededError):
        await asyncio.to_thread(
            litellm.completion,
            messages=[{"role": "user", "content": "a" * 9000}],
            **address(api, provider, monkeypatch),
        )
