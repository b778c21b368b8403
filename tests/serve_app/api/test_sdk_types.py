"""Every block and item that the official SDKs allow in a history is taken. The SDKs' own types list them."""

import collections.abc
import typing
from dataclasses import replace

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam, BetaThinkingConfigParam, BetaToolUnionParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from tests.conversations import tool
from tests.fake_engine import END_OF_TURN, FakeEngine
from tests.pictures import in_base64
from tests.serve_app.api.families import gemma4_card

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
HI = {"role": "user", "content": "Hi"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "x", "name": "f", "input": {}}]}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
NO_PDF = "(A PDF was left out here, because it cannot be read.)"
Q = '<|"|>'


@pytest.fixture
def engine():
    engine = FakeEngine()
    engine.card = replace(gemma4_card(), context=1 << 17)
    engine.script = [END_OF_TURN]
    return engine


def examples(kind, depth=0):
    """Values of that type, with every field, which between them take each branch of each union."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return [arguments[0]]
    if origin is typing.Union:
        return [value for each in arguments if each is not type(None) for value in examples(each, depth)]
    if typing_extensions.is_typeddict(kind) and depth < 6:
        hints = typing_extensions.get_type_hints(kind).items()
        fields = {key: values for key, hint in hints if (values := examples(hint, depth + 1))}
        counts = range(max(map(len, fields.values()), default=1))
        return [{key: values[count % len(values)] for key, values in fields.items()} for count in counts]
    if origin is dict:
        return [{}]
    if origin and issubclass(origin, collections.abc.Iterable) and arguments:
        return [[value] for value in examples(arguments[0], depth)]
    return {str: ["x"], int: [1], float: [1.0], bool: [False], object: [{}]}.get(kind, [])


def prompt_of(engine):
    return engine.card.tokenizer.decode(engine.requests[-1].prompt).replace(Q, "'")


async def refusals(api, route, bodies):
    replies = [(await api.post(route, {"model": "fake", "max_tokens": 1} | body), body) for body in bodies]
    assert len(replies) > 3
    return [(reply["error"]["message"], body) for (status, reply), body in replies if status != 200]


async def test_every_block_of_anthropics(api):
    blocks = examples(BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) >= 24
    histories = [
        [HI, USE, {"role": "user" if block["type"] == "tool_result" else "assistant", "content": [block]}, HI]
        for block in blocks
    ]
    assert await refusals(api, MESSAGES, ({"messages": each} for each in histories)) == []
    assert (
        await refusals(
            api, MESSAGES, ({"messages": [HI], "tools": [each]} for each in examples(BetaToolUnionParam))
        )
        == []
    )
    settings = ({"messages": [HI], "thinking": each} for each in examples(BetaThinkingConfigParam))
    assert await refusals(api, MESSAGES, settings) == []


async def test_every_item_of_responses_but_a_users_own_attachment_and_a_reference(api):
    items = examples(ResponseInputItemParam)
    assert len({item["type"] for item in items}) >= 36
    for message, body in await refusals(api, RESPONSES, ({"input": [HI, item, HI]} for item in items)):
        item = body["input"][1]
        is_attachment = item.get("role") in ("user", "system") and item["content"][0]["type"] != "input_text"
        assert is_attachment or "store to false" in message, (message, item)
    assert (
        await refusals(api, RESPONSES, ({"input": [HI], "tools": [each]} for each in examples(ToolParam)))
        == []
    )


async def test_every_message_of_a_chat_but_a_users_own_attachment(api):
    bodies = ({"messages": [HI, each, HI]} for each in examples(ChatCompletionMessageParam))
    refused = [body["messages"][1] for _, body in await refusals(api, CHAT, bodies)]
    assert [(each["role"], each["content"][0]["type"]) for each in refused] == [
        ("user", kind) for kind in ("image_url", "input_audio", "file")
    ]


async def test_what_a_result_holds_is_read_or_else_named(api, engine):
    parts = [
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain."}},
        {
            "type": "search_result",
            "title": "Found",
            "source": "wiki",
            "content": [{"type": "text", "text": "It."}],
        },
        PDF,
        {"type": "image", "source": {"type": "base64", "data": in_base64(b"any")}},
    ]
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "x", "content": parts}]}
    await api.ok(MESSAGES, {"messages": [HI, USE, answer], "max_tokens": 1})
    no_image = NO_PDF.replace("A PDF", "An image")
    assert prompt_of(engine).endswith(
        f"'Notes\nPlain.\nFound\nwiki\nIt.\n{NO_PDF}\n{no_image}'}}<tool_response|>"
    )


async def test_a_users_own_pdf_is_refused_with_the_path_that_claude_code_looks_for(api):
    asked = {"role": "user", "content": [{"type": "text", "text": "Read it."}, PDF]}
    status, reply = await api.post(MESSAGES, {"messages": [HI, USE, asked], "max_tokens": 1})
    assert (status, reply["error"]["message"].partition(": ")[0]) == (400, "messages.2.content.1.document")
    asked["content"][1] = {"type": "image", "source": {"type": "base64", "data": in_base64(b"any")}}
    _, reply = await api.post(MESSAGES, {"messages": [asked], "max_tokens": 1})
    assert reply["error"]["message"].startswith("Could not process image: this model takes no images")


async def test_a_file_of_text_is_read(api, engine):
    file = {"filename": "a.csv", "file_data": f"data:text/csv;base64,{in_base64('é,1'.encode('utf-8-sig'))}"}
    await api.ok(CHAT, {"messages": [{"role": "user", "content": [{"type": "file", "file": file}]}]})
    assert "user\na.csv\né,1<turn|>" in prompt_of(engine)


async def test_a_hosted_search_is_shown_as_a_call_and_its_result(api, engine):
    found = {"type": "web_search_result", "title": "Mars", "encrypted_content": "A" * 999}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "red"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "Mars."},
    ]
    await api.ok(MESSAGES, {"messages": [HI, {"role": "assistant", "content": blocks}, HI], "max_tokens": 1})
    assert (
        "model\n<|tool_call>call:web_search{query:'red'}<tool_call|><|tool_response>response:web_search{value:'"
        '[{"type": "web_search_result", "title": "Mars", '
        '"encrypted_content": "(left out, because it cannot be read)"}]'
        "'}<tool_response|>Mars.<turn|>"
    ) in prompt_of(engine)

    call = {"type": "web_search_call", "id": "s", "status": "completed", "action": {"query": "red"}}
    await api.ok(RESPONSES, {"model": "fake", "input": [HI, call]})
    assert prompt_of(engine).endswith(
        "call:web_search{action:{query:'red'}}<tool_call|>"
        "<|tool_response>response:web_search{value:'(left out, because it cannot be read)'}<tool_response|>"
    )


async def test_a_summary_stands_for_what_came_before_it(api, engine):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}]}
    await api.ok(
        MESSAGES,
        {"system": "Be brief.", "messages": [{**HI, "content": "Old"}, summary, HI], "max_tokens": 1},
    )
    assert "brief.<turn|>\n<|turn>user\nA summary of the conversation so far:\nWe met.<turn|>" in prompt_of(
        engine
    )


def declared(engine):
    return [part.partition("{")[0] for part in prompt_of(engine).split("declaration:")[1:]]


async def test_tools_that_a_history_adds_and_removes(api, engine):
    changes = [
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "new", "input_schema": {}}},
        },
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    tools = [{"name": "old", "input_schema": {}}, {"type": "bash_20250124", "name": "bash"}]
    await api.ok(
        MESSAGES, {"messages": [HI, {"role": "system", "content": changes}], "tools": tools, "max_tokens": 1}
    )
    assert declared(engine) == ["bash", "new"]
    assert "command:{description:" in prompt_of(engine)

    def function(name):
        return {"type": "function", "name": name}

    items = [
        {"type": "additional_tools", "role": "developer", "tools": [function("new")]},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "x"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [function("found")]},
    ]
    await api.ok(RESPONSES, {"model": "fake", "input": [HI, *items], "tools": [function("old")]})
    assert declared(engine) == ["old", "new", "found"]


async def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt_as_it_is(api, engine):
    tools = [tool(name, "", {}) for name in ("left", "right")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    await api.ok(CHAT, {"messages": [HI], "tools": tools, "tool_choice": allowed})
    flat = [{"type": "function", **each["function"]} for each in tools]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [flat[1], {"type": "web_search"}]}
    await api.ok(RESPONSES, {"model": "fake", "input": [HI], "tools": flat, "tool_choice": choice})
    chat, response = engine.requests
    assert (declared(engine), chat.prompt, chat.grammar) == (
        ["left", "right"],
        response.prompt,
        response.grammar,
    )
    assert ("call:right" in chat.grammar, "call:left" in chat.grammar) == (True, False)


async def test_the_tools_of_several_mcp_servers(api, engine):
    kinds = ["string", "string", "integer", "boolean", "string"]
    tools = [
        tool(f"mcp__server__tool_{n}", "", {f"field_{k}_{n}": {"type": kind} for k, kind in enumerate(kinds)})
        for n in range(300)
    ]
    await api.ok(CHAT, {"messages": [HI], "tools": tools})
    assert len(declared(engine)) == 300
