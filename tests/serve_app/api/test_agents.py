"""Responses and Messages, through the official clients, over an engine that says what it is told."""

import asyncio
import json
from unittest.mock import ANY

import agents
import anthropic
import openai
import pytest
from pydantic import BaseModel

from deployments.router.errors import CrashLoopError
from deployments.router.jobs import Ticket
from gemma_engine.types import Penalties
from serve_app.api.core import generating
from tests.fake_engine import END_OF_TURN, FakeEngine, fake_dispatcher
from tests.serve_app.api.client import serving
from tests.serve_app.api.families import gemma4_card

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    RESPONSES: {"model": "fake", "input": HI},
    MESSAGES: {"messages": HI, "max_tokens": 99},
    CHAT: {"messages": HI},
}
FRUIT = {"type": "object", "properties": {"fruit": {"type": "string"}}, "required": ["fruit"]}
THOUGHT = "<|channel>thought\nTwo prices.\n<channel|>"
PEARS, PLUMS = (
    f'<|tool_call>call:price{{fruit:<|"|>{each}<|"|>}}<tool_call|>' for each in ("pears", "plums")
)
RESULTS = "".join(
    f'<|tool_response>response:price{{value:<|"|>{each}<|"|>}}<tool_response|>' for each in (17, 82)
)


@pytest.fixture
def engine():
    engine = FakeEngine(step_s=0.0005)
    engine.card = gemma4_card()
    return engine


def say(engine, text):
    engine.script = [*engine.card.tokenizer.encode(text), END_OF_TURN]


def prompts(engine):
    return [engine.card.tokenizer.decode(request.prompt) for request in engine.requests]


def assert_the_loop_went_on(engine):
    first, second = prompts(engine)
    assert "<|think|>\nBe brief.<|tool>declaration:price" in first
    assert second == f"{first}{THOUGHT}{PEARS}{PLUMS}{RESULTS}<|channel>thought\n"


async def test_a_streamed_tool_loop_through_responses(api, engine):
    async def ask(items):
        tools = [{"type": "function", "name": "price", "parameters": FRUIT}, {"type": "web_search"}]
        settings = {"instructions": "Be brief.", "tools": tools, "reasoning": {"effort": "low"}}
        async with api.openai.responses.stream(model="fake", input=items, **settings) as stream:
            return [event async for event in stream], await stream.get_final_response()

    say(engine, THOUGHT + PEARS + PLUMS)
    events, first = await ask(HI)
    thought, pears, plums = first.output
    assert (first.status, thought.content[0].text, plums.name) == ("completed", "Two prices.", "price")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [each.delta for each in events if each.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == pears.arguments + plums.arguments == '{"fruit": "pears"}{"fruit": "plums"}'

    say(engine, "<channel|>99 in all.")
    engine.cached_tokens = 32
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in ((plums, "82"), (pears, "17"))
    ]
    _, second = await ask([*HI, *(item.to_dict() for item in first.output), *results])
    assert (second.output_text, second.usage.input_tokens_details.cached_tokens) == ("99 in all.", 32)
    assert (second.usage.input_tokens, second.usage.output_tokens) == (len(engine.requests[1].prompt), 12)
    assert_the_loop_went_on(engine)


async def test_a_streamed_tool_loop_through_messages(api, engine):
    settings = {
        "model": "fake",
        "tools": [{"name": "price", "input_schema": FRUIT}],
        "thinking": {"type": "adaptive"},
    }

    async def ask(messages, header):
        system = [
            {"type": "text", "text": each}
            for each in (f"x-anthropic-billing-header: cch={header};", "Be brief.")
        ]
        async with client.messages.stream(
            messages=messages, system=system, max_tokens=32_000, **settings
        ) as stream:
            return await stream.get_final_message()

    async with api.anthropic() as client:
        say(engine, THOUGHT + PEARS + PLUMS)
        first = await ask(HI, 1)
        thought, pears, plums = first.content
        assert (first.stop_reason, thought.thinking, plums.input) == (
            "tool_use",
            "Two prices.",
            {"fruit": "plums"},
        )

        say(engine, "<channel|>99 in all.")
        engine.cached_tokens = 32
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text}
            for call, text in ((plums, "82"), (pears, "17"))
        ]
        messages = [
            *HI,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
        second = await ask(messages, 2)
        counted = await client.messages.count_tokens(messages=messages, system="Be brief.", **settings)
    assert (second.stop_reason, second.content[0].text, second.usage.cache_read_input_tokens) == (
        "end_turn",
        "99 in all.",
        32,
    )
    assert second.usage.input_tokens + 32 == counted.input_tokens == len(engine.requests[1].prompt)
    assert_the_loop_went_on(engine)


async def test_the_agents_sdk_runs_a_tool_and_gets_a_typed_output(api, engine, monkeypatch):
    class Bill(BaseModel):
        total: int

    @agents.function_tool
    def price(fruit: str) -> int:
        say(engine, json.dumps({"total": len(fruit)}))
        return 17

    monkeypatch.setenv("OPENAI_BASE_URL", f"{api.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agents.set_tracing_disabled(True)  # or it would upload them
    say(engine, PEARS)
    result = await agents.Runner.run(
        agents.Agent("Grocer", model="fake", tools=[price], output_type=Bill), "Pears?"
    )
    assert result.final_output == Bill(total=5)
    assert 'response:price{value:<|"|>17<|"|>}' in prompts(engine)[1]
    assert '"total"' in engine.requests[1].grammar


async def test_codexs_namespaces_and_custom_tools_come_back_as_they_were_declared(api, engine):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {
            "type": "namespace",
            "name": "shop",
            "tools": [{"type": "function", "name": "price", "parameters": FRUIT}],
        },
        {"type": "custom", "name": "patch", "format": grammar},
    ]
    said = PEARS.replace("price", "shop.price") + '<|tool_call>call:patch{input:<|"|>+"a"\n<|"|>}<tool_call|>'
    say(engine, said)
    events = await api.events(RESPONSES, {"model": "fake", "input": "Hi", "tools": tools})
    price, patch = items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (price["namespace"], price["name"], patch["type"], patch["input"]) == (
        "shop",
        "price",
        "custom_tool_call",
        '+"a"\n',
    )
    assert events[-1]["response"]["output"] == items
    await api.ok(RESPONSES, {"model": "fake", "input": [*HI, *items], "tools": tools})
    assert "start: PATCH" in prompts(engine)[0]
    assert prompts(engine)[1].startswith(prompts(engine)[0] + said)


@pytest.mark.parametrize(
    ("route", "sign"),
    [(RESPONSES, b"event: response.in_progress"), (MESSAGES, b"event: ping"), (CHAT, b": keep-alive")],
)
async def test_a_stream_opens_at_once_and_speaks_while_its_prompt_is_read(
    api, engine, monkeypatch, route, sign
):
    monkeypatch.setattr(generating, "KEEP_ALIVE_S", 0.01)
    say(engine, "Late.")
    engine.steps_left, engine.tokens_per_step = 0, 9
    async with api.http.post(route, json=BODIES[route] | {"stream": True}) as response:
        for _ in range(3):
            await response.content.readuntil(sign)
        engine.steps_left = 1
        assert b'"Late."' in await response.read()


async def test_max_tokens_shrinks_to_the_context_and_a_prompt_never_does(api, engine):
    engine.tokens_per_step, engine.script = 50, engine.card.tokenizer.encode("a")
    long = [{"role": "user", "content": "a" * 8100}]
    chat = await api.ok(CHAT, {"messages": long, "max_tokens": 32_000})
    assert (chat["usage"]["total_tokens"], chat["choices"][0]["finish_reason"]) == (8192, "length")
    response = await api.ok(RESPONSES, {"model": "fake", "input": long, "max_output_tokens": 32_000})
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    reasons = [
        (await api.ok(MESSAGES, {"messages": long, "max_tokens": n}))["stop_reason"] for n in (5, 32_000)
    ]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
    status, refusal = await api.post(
        MESSAGES, {"messages": [{"role": "user", "content": "a" * 9000}], "max_tokens": 9}
    )
    assert (status, refusal["error"]["message"]) == (
        400,
        f"prompt is too long: {chat['usage']['prompt_tokens'] + 900} tokens > 8191 maximum",
    )


async def test_a_cut_call_is_left_out_of_a_whole_reply(api, engine):
    say(engine, PEARS + PLUMS)
    limit = len(engine.script) - 6
    message = await api.ok(
        MESSAGES, {"messages": HI, "tools": [{"name": "price", "input_schema": FRUIT}], "max_tokens": limit}
    )
    assert (message["stop_reason"], [each["input"] for each in message["content"]]) == (
        "max_tokens",
        [{"fruit": "pears"}],
    )


async def test_messages_name_their_stop_sequence_and_continue_the_assistant(api, engine):
    say(engine, " two. three")
    messages = [*HI, {"role": "assistant", "content": "One,"}]
    reply = await api.ok(
        MESSAGES,
        {"messages": messages, "max_tokens": 99, "stop_sequences": ["!", "."], "presence_penalty": 1},
    )
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        " two",
        "stop_sequence",
        ".",
    )
    assert prompts(engine)[0].endswith("model\nOne,")
    assert engine.requests[0].penalties == Penalties(presence=1)


async def test_a_refusal_is_the_assistants_text(api, engine):
    for route, key in ((CHAT, "messages"), (RESPONSES, "input")):
        refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
        await api.ok(
            route, {"model": "fake", key: [*HI, refusal, *HI], "max_tokens": 1, "max_output_tokens": 1}
        )
        assert "model\nNo.<turn|>" in prompts(engine)[-1]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id needs stored state"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "needs stored state"),
        (RESPONSES, {"input": [*HI, {"type": "compaction_trigger"}]}, "compacts nothing"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "not in tools"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, {"tools": [{"name": "bash"}]}, "tools[0].input_schema"),
    ],
)
async def test_what_cannot_be_done_is_named(api, engine, route, fields, words):
    status, refusal = await api.post(route, BODIES[route] | fields)
    assert (status, refusal["error"]["type"], refusal.get("type")) == (
        400,
        "invalid_request_error",
        "error" if route == MESSAGES else None,
    )
    assert words in refusal["error"]["message"]
    assert not engine.requests


async def test_a_stream_that_fails_raises_in_each_client(api, engine):
    engine.script = [*engine.card.tokenizer.encode("ok"), ValueError("no good")]
    with pytest.raises(openai.APIError, match="no good"):
        _ = [
            event async for event in await api.openai.responses.create(model="fake", input="Hi", stream=True)
        ]
    assert (await api.events(RESPONSES, {"model": "fake", "input": "Hi"}))[-1]["response"][
        "status"
    ] == "failed"
    async with api.anthropic() as client, client.messages.stream(model="fake", **BODIES[MESSAGES]) as stream:
        with pytest.raises(anthropic.APIStatusError, match="no good"):
            await stream.get_final_message()


async def test_codex_is_told_not_to_repeat_a_request_that_crashes_replicas(api, monkeypatch):
    async def crash(*_):
        raise CrashLoopError("do not repeat it")

    monkeypatch.setattr(Ticket, "receive", crash)
    error, failed = (await api.events(RESPONSES, BODIES[RESPONSES]))[-2:]
    assert (error["code"], failed["response"]["error"]["code"]) == (
        "request_crashes_replica",
        "invalid_prompt",
    )


async def test_a_text_block_has_no_null_that_vercels_sdk_refuses(api, engine):
    say(engine, "Hello.")
    assert (await api.ok(MESSAGES, BODIES[MESSAGES]))["content"] == [{"type": "text", "text": "Hello."}]


async def test_a_chats_chunks_are_cut_as_openais_though_its_tokens_come_at_once(api, engine):
    say(engine, f"{THOUGHT}Wait.{PEARS}{PLUMS}")
    engine.tokens_per_step = 999
    tools = [{"function": {"name": "price", "parameters": FRUIT}}]
    choices = [
        event["choices"][0] for event in (await api.events(CHAT, {"messages": HI, "tools": tools}))[:-1]
    ]
    start = {"function": {"arguments": "", "name": "price"}, "id": ANY, "type": "function"}
    assert [choice["delta"] for choice in choices] == [
        {"role": "assistant", "content": "", "reasoning_content": "Two prices."},
        {"content": "Wait."},
        {"content": None, "tool_calls": [{"index": 0, **start}]},
        {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": '{"fruit": "pears"}'}}]},
        {"content": None, "tool_calls": [{"index": 1, **start}]},
        {"content": None, "tool_calls": [{"index": 1, "function": {"arguments": '{"fruit": "plums"}'}}]},
        {"content": None},
    ]
    assert [choice["finish_reason"] for choice in choices] == [None] * 6 + ["tool_calls"]


async def test_anthropics_clients_send_the_key_in_either_header(engine, monkeypatch):
    monkeypatch.setenv("KEYS", "right")
    say(engine, "Hello.")
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, api_key_env="KEYS") as api:
        for keys in ({"api_key": "right"}, {"auth_token": "right"}):
            async with api.anthropic(**keys) as client:
                assert (await client.messages.create(model="fake", **BODIES[MESSAGES])).content[
                    0
                ].text == "Hello."
        async with api.anthropic() as client:
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                await client.messages.create(model="fake", **BODIES[MESSAGES])


async def test_each_turn_goes_to_the_replica_that_read_the_one_before():
    engines = [FakeEngine(context=8192) for _ in range(3)]
    async with fake_dispatcher(*engines) as (dispatcher, _), serving(dispatcher) as api:

        async def converse(name):
            for turn in range(1, 5):
                system = f"x-anthropic-billing-header: cch={name}{turn};\n{name * 2000}"
                await api.ok(MESSAGES, {"system": system, "messages": HI * turn, "max_tokens": 2})

        await asyncio.gather(*map(converse, "abc"))
    holders = {
        (request.prompt[:999], number) for number, each in enumerate(engines) for request in each.requests
    }
    assert len(holders) == 3
