"""Thinking, and tools in each family's own format, through the official client."""

import json

import pytest

from tests.conversations import ASK, TOOLS
from tests.fake_engine import FakeEngine, fake_dispatcher
from tests.serve_app.api.client import serving
from tests.serve_app.api.families import gemma4_card, qwen_card

PATH, Q = "/v1/chat/completions", '<|"|>'
WRITES = {  # a thought, the two calls of ARGUMENTS, and what comes between text and a call
    "gemma": (
        "<|channel>thought\n{}\n<channel|>",
        f'<|tool_call>call:weather{{city:{Q}é "x"\n\\}}{Q}}}<tool_call|>'
        f"<|tool_call>call:plan.trip{{stops:[{{Nights:2,town:{Q}a,b:c{Q}}}],tags:[null]}}<tool_call|>",
        "",
    ),
    "qwen": (
        "<think>\n{}\n</think>\n\n",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "é \\"x\\"\\n\\\\}"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "plan.trip", "arguments": '
        '{"stops": [{"Nights": 2, "town": "a,b:c"}], "tags": [null]}}\n</tool_call>',
        "\n",
    ),
}
ARGUMENTS = [{"city": 'é "x"\n\\}'}, {"stops": [{"Nights": 2, "town": "a,b:c"}], "tags": [None]}]


@pytest.fixture(params=WRITES)
def family(request):
    return request.param


@pytest.fixture
async def served(family, templates):
    engine = FakeEngine()
    engine.card = gemma4_card() if family == "gemma" else qwen_card(templates["qwen3"])
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        yield api, engine


def script(engine, text):
    engine.script = [*engine.card.tokenizer.encode(text), 106]


async def ask(api, streamed, **fields):
    fields = {"model": "fake", "messages": [ASK], "reasoning_effort": "low"} | fields
    if not streamed:
        return await api.openai.chat.completions.create(**fields)
    async with api.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        return await stream.get_final_completion()


@pytest.mark.parametrize("streamed", [False, True])
async def test_thinking_comes_apart_from_the_content_and_no_stop_string_cuts_it(served, family, streamed):
    api, engine = served
    thought = WRITES[family][0].format("thought\n\né END\n")
    script(engine, f"{thought}\nIt is. END more")
    engine.step_s = 0.0005
    reply = await ask(api, streamed, stop="END")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("thought\n\né END\n", "\nIt is. ")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(
        engine.card.tokenizer.encode(thought)
    )


async def test_a_reply_that_ends_while_thinking_has_no_content(served, family):
    api, engine = served
    script(engine, WRITES[family][0].format("a" * 50))
    [choice] = (await ask(api, False, max_tokens=20)).choices
    assert (choice.finish_reason, choice.message.content, set(choice.message.reasoning_content)) == (
        "length",
        "",
        {"a"},
    )


async def test_a_completion_shows_the_markers(served, family):
    api, engine = served
    script(engine, thought := WRITES[family][0].format("a"))
    assert (await api.ok("/v1/completions", {"prompt": "a", "max_tokens": 99}))["choices"][0][
        "text"
    ] == thought


@pytest.mark.parametrize(
    ("fields", "gemma", "qwen"),
    [
        ({}, False, True),
        ({"reasoning_effort": "high"}, True, True),
        ({"reasoning_effort": "none"}, False, False),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, True, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, False),
        ({"response_format": {"type": "json_object"}}, False, False),
        ({"response_format": {"type": "json_object"}, "reasoning_effort": "low"}, True, True),
    ],
    ids=str,
)
async def test_the_switches(served, family, fields, gemma, qwen):
    prompt = (await served[0].ok("/v1/chat/render", {"messages": [ASK]} | fields))["prompt"]
    assert ("<|think|>" in prompt) == gemma if family == "gemma" else ("</think>" not in prompt) == qwen


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reasoning_effort": "lots"}, "reasoning_effort must be one of none, minimal, low"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "enable_thinking must be true or false"),
    ],
)
async def test_a_bad_switch(served, fields, message):
    status, reply = await served[0].post(PATH, {"messages": [ASK]} | fields)
    assert (status, message in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize("family", ["qwen"])
async def test_a_variable_cannot_replace_the_servers_own(served):
    status, reply = await served[0].post(PATH, {"messages": [ASK], "chat_template_kwargs": {"messages": []}})
    assert (status, reply["error"]["message"]) == (400, "messages is set by the server: leave it out")


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_loop_with_two_calls_whose_next_prompt_has_the_replys_own_tokens(served, family, streamed):
    (api, engine), (thought, calls, lead) = served, WRITES[family]
    text = "Wait."
    script(engine, thought.format("Hm.") + text + lead + calls)
    engine.step_s = 0.0005
    [first] = (await ask(api, streamed, tools=TOOLS)).choices
    assert (first.finish_reason, first.message.content or "") == ("tool_calls", text)
    assert [json.loads(call.function.arguments) for call in first.message.tool_calls] == ARGUMENTS
    said = (*engine.requests[0].prompt, *engine.script[:-1])

    script(engine, ("More.\n<channel|>" if family == "gemma" else thought.format("More.")) + "Warm.")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in first.message.tool_calls
    ]
    [second] = (
        await ask(api, streamed, tools=TOOLS, messages=[ASK, first.message.model_dump(), *results])
    ).choices
    assert (second.message.reasoning_content, second.message.content) == ("More.", "Warm.")
    assert engine.requests[1].prompt[: len(said)] == said


async def test_a_marker_that_the_model_spells_in_text_opens_no_call(served, family):
    api, engine = served
    engine.script = [*(238 + byte for byte in WRITES[family][1].encode()), 106]
    [choice] = (await ask(api, False, tools=TOOLS)).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", WRITES[family][1])


async def test_wherever_a_reply_is_cut_no_half_call_looks_whole(served, family):
    api, engine = served
    script(engine, WRITES[family][1])
    for limit in range(len(engine.script) - 1, 0, -7)[::-1]:
        body = {"messages": [ASK], "tools": TOOLS, "max_tokens": limit}
        [choice] = (await api.ok(PATH, body))["choices"]
        whole = [
            json.loads(call["function"]["arguments"]) for call in choice["message"].get("tool_calls", ())
        ]
        assert (choice["finish_reason"], whole, choice["message"]["content"] or "") == (
            "length",
            ARGUMENTS[: len(whole)],
            "",
        )
        chunks = [event["choices"][0] for event in (await api.events(PATH, body))[:-1]]
        streamed = {}
        for call in (call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())):
            streamed[call["index"]] = streamed.get(call["index"], "") + call["function"]["arguments"]
        assert chunks[-1]["finish_reason"] == "length"
        for half in list(streamed.values())[len(whole) :]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(half or "{}")
    assert len(whole) == 2
