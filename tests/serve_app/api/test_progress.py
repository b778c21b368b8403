"""`return_progress`, as llama-server spells it."""

import pytest

from gemma_engine import Engine
from tests.fake_engine import fake_dispatcher
from tests.serve_app.api.client import serving
from tests.virtual_time import in_virtual_time

TEXT = "@" * 300
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 4, "echo": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 4},
    "/v1/responses": {"model": "fake", "input": TEXT, "max_output_tokens": 4},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 4},
}


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine.load(tiny_model("gemma-e2b-like"), max_batch=2, step_tokens=128, introspection=False)


def progress_in(events):
    return [event["prompt_progress"] for event in events if "prompt_progress" in event]


@pytest.mark.parametrize("route", BODIES)
@in_virtual_time
async def test_a_stream_says_how_much_is_cached_and_read_if_it_is_asked(engine, route):
    body = BODIES[route] | {"cache_salt": route, "seed": 0}
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        cold, warm = [
            progress_in(await api.events(route, body | {"return_progress": True})) for _ in range(2)
        ]
        assert not progress_in(await api.events(route, body))
        usage = (await api.ok(route, body | {"return_progress": True, "cache_salt": ""}))["usage"]
    total = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    counts = [(each["total"], each["cache"], each["processed"]) for each in cold + warm]
    assert counts == [
        (total, 0, 128),
        (total, 0, 256),
        (total, 0, total),
        (total, (total - 1) // 16 * 16, total),
    ]
    assert [each["time_ms"] for each in cold] == sorted(each["time_ms"] for each in cold)


async def test_the_official_client_puts_the_same_reply_together(api):
    body = BODIES["/v1/chat/completions"] | {"model": "fake", "seed": 0, "n": 2}
    whole = await api.openai.chat.completions.create(**body | {"max_tokens": 8})
    extra = {"return_progress": True, "cache_salt": "own"}
    async with api.openai.chat.completions.stream(**body | {"max_tokens": 8}, extra_body=extra) as stream:
        chunks = [event.chunk async for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert chunks[0].prompt_progress["processed"] >= 128
    assert [each.message.content for each in streamed.choices] == [
        each.message.content for each in whole.choices
    ]
    assert {each.message.role for each in streamed.choices} == {"assistant"}
