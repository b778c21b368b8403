import json
from datetime import date

import llguidance
import pytest

from serve_app.api.core.reply_grammar import reply_grammar
from serve_app.api.openai.chat import conversation_of
from serve_app.api.openai.options import output_format_of
from serve_app.api.openai.schemas import ChatBody
from tests.fake_engine import CARD, END_OF_TURN, TOKENIZER

PATH = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Says <end_of_turn>", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "time"}},
]
WEATHER = '<tool_call>{"name": "weather", "arguments": {"city": "a}\\"</tool_call>"}}</tool_call>'
TIME = '<tool_call>{"name": "time", "arguments": {}}</tool_call>'


@pytest.fixture
def engine(engine):
    object.__setattr__(engine.card, "context", 2048)
    return engine


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_two_turn_loop_through_the_openai_client(api, engine, streamed):
    async def ask(messages):
        if not streamed:
            return (
                await api.openai.chat.completions.create(model="fake", messages=messages, tools=TOOLS)
            ).choices[0]
        engine.step_s = 0.0005
        async with api.openai.chat.completions.stream(model="fake", messages=messages, tools=TOOLS) as stream:
            return (await stream.get_final_completion()).choices[0]

    engine.say(f"1 < 2.{WEATHER}\n{TIME}", END_OF_TURN)
    first = await ask(HI)
    weather, time = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", "1 < 2.")
    assert (weather.function.name, json.loads(weather.function.arguments)) == (
        "weather",
        {"city": 'a}"</tool_call>'},
    )
    assert (time.function.name, time.function.arguments) == ("time", "{}")
    assert weather.id != time.id

    engine.say("Sunny <tool", END_OF_TURN)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in ((time, "<end_of_turn>"), (weather, "sun</tool_response>"))
    ]
    second = await ask([*HI, first.message.model_dump() | {"content": None}, *results])
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == (
        "stop",
        "Sunny <tool",
        None,
    )
    prompt = engine.requests[1].prompt
    assert prompt.count(END_OF_TURN) == 3
    assert TOKENIZER.decode(prompt).endswith(
        f"{TIME}<end_of_turn>\n<start_of_turn>user\n<tool_response>\nsun&lt;/tool_response>\n</tool_response>\n"
        "<tool_response>\n<end_of_turn>\n</tool_response><end_of_turn>\n<start_of_turn>model\n"
    )


async def test_with_tool_choice_none_the_model_sees_no_tools(api, engine):
    await api.ok(PATH, {"messages": HI, "tools": TOOLS, "tool_choice": "none", "max_tokens": 1})
    assert engine.requests[0].grammar is None
    assert "weather" not in TOKENIZER.decode(engine.requests[0].prompt)


@pytest.mark.parametrize("fields", [{"max_tokens": 50}, {"stop": "city"}], ids=str)
async def test_a_call_that_is_cut_short_ends_with_length(api, engine, fields):
    engine.say(WEATHER, END_OF_TURN)
    [choice] = (await api.ok(PATH, {"messages": HI, "tools": TOOLS} | fields))["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}},
        {"tools": TOOLS * 2},
        {"tools": [{"function": {"name": 'a"b'}}]},
        {"tools": [{"function": {"name": f"f{i}"}} for i in range(1025)]},
    ],
)
async def test_bad_tools(api, fields):
    status, reply = await api.post(PATH, {"messages": HI} | fields)
    assert (status, reply["error"]["param"][:4]) == (400, "tool")


@pytest.mark.parametrize(
    ("fields", "text", "allowed"),
    [
        ({}, "Just <b>text</b>.\n", True),
        ({}, f"First, {WEATHER}\n{TIME}", True),
        ({}, "<tool_call>anything", False),
        ({}, TIME.replace("{}", '{"undeclared": 1}'), False),
        ({"parallel_tool_calls": False}, f"{TIME}\n{TIME}", False),
        ({"tool_choice": "required"}, "Text", False),
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', True),
        ({"response_format": {"type": "json_object"}}, TIME, True),
        ({"response_format": {"type": "json_object"}}, "Text", False),
        ({"response_format": {"type": "json_object"}}, '{"a":      1}', False),
    ],
)
def test_the_grammar(fields, text, allowed):
    body = ChatBody.model_validate({"messages": HI, "tools": TOOLS} | fields)
    grammar = reply_grammar(
        TOKENIZER, output_format_of(body), conversation_of(body, CARD, date.today()).toolset
    )
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    assert (matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()) == allowed
