"""Structured output, on a real engine whose random weights would never write JSON by themselves."""

import asyncio
import json
import re
import threading
from typing import Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel

from gemma_engine import Engine
from gemma_engine.core.replies import text as text_reply
from gemma_engine.types import Request
from loadtest.bench.schemas import SCHEMAS, Owner, Person, record
from tests.fake_engine import fake_dispatcher
from tests.gemma_engine.running import run
from tests.serve_app.api.client import serving

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tiny_model):
    return Engine.load(tiny_model("gemma-27b-like"), precision="q8")


@pytest.fixture
async def api(model):
    async with fake_dispatcher(model) as (dispatcher, _), serving(dispatcher) as api:
        yield api


def asking_for(schema, strict=False, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}
    return {
        "messages": HI,
        "response_format": form,
        "show_schema": False,
        "seed": 1,
        "max_tokens": 200,
    } | fields


@pytest.mark.parametrize("top_k", [64, 0], ids=["shortlist", "all logits"])
@pytest.mark.parametrize("number", range(len(SCHEMAS)))
async def test_a_reply_that_stops_validates(api, number, top_k):
    choices = (await api.ok(CHAT, asking_for(SCHEMAS[number], n=6, top_k=top_k)))["choices"]
    endings = {choice["finish_reason"] for choice in choices}
    has_free_text = "summary" in SCHEMAS[number].get("properties", {})  # which noise may never close
    assert endings <= {"stop", "length"} and ("stop" in endings or has_free_text)
    for choice in choices:
        if choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMAS[number])


async def test_the_openai_client_parses_a_pydantic_model(api):
    reply = await api.openai.chat.completions.parse(
        model="fake", messages=HI, response_format=Person, seed=0, extra_body={"show_schema": False}
    )
    assert isinstance(reply.choices[0].message.parsed, Person)


async def test_a_json_object_a_regex_and_a_choice(api):
    async def texts(**fields):
        reply = await api.ok("/v1/completions", {"prompt": "a", "n": 8, "seed": 0, "max_tokens": 30} | fields)
        return [choice["text"] for choice in reply["choices"]]

    assert all(text.startswith("{") for text in await texts(response_format={"type": "json_object"}))
    assert all(
        re.fullmatch(r"\d{3}/\d", text) for text in await texts(structured_outputs={"regex": r"\d{3}/\d"})
    )
    options = ["yes", 'n"o\n', "\U0001fae9"]
    assert set(await texts(structured_outputs={"choice": options}, n=40, temperature=2)) == set(options)


async def test_logprobs_are_taken_before_the_grammar_and_top_k(api):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 3, "max_tokens": 1, "top_k": 1}
    free, forced = [
        (await api.ok(CHAT, body | extra))["choices"][0]["logprobs"]["content"][0]
        for extra in ({}, {"structured_outputs": {"choice": ["7"]}})
    ]
    assert forced["top_logprobs"] == free["top_logprobs"]
    assert (forced["token"], forced["bytes"]) == ("7", [55])
    assert -100 < forced["logprob"] < free["logprob"] < 0


async def test_the_schema_is_shown_unless_the_request_says_not_to(api):
    shown, hidden = [
        (await api.ok("/v1/chat/render", asking_for(Person.model_json_schema(), show_schema=show)))["prompt"]
        for show in (True, False)
    ]
    assert "as it is written in the text" in shown
    assert hidden == "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"


class Tags(BaseModel):
    tags: set[Literal["a", "b"]]


class Counts(BaseModel):
    counts: dict[Literal["a"], int]


class Known(BaseModel):
    key: UUID4


@pytest.mark.parametrize("kind", [Tags, Counts, Known])
async def test_what_cannot_be_enforced_is_refused_by_name_when_strict_and_else_left_out(api, kind):
    [field] = kind.model_fields
    status, reply = await api.post(CHAT, asking_for(kind.model_json_schema(), strict=True))
    assert status == 400
    assert f"at properties.{field}" in reply["error"]["message"]
    reply = await api.ok(CHAT, asking_for(kind.model_json_schema(), max_tokens=12))
    assert reply["choices"][0]["message"]["content"].startswith(f'{{"{field}"')


def chained(length, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "null"}}}


def nested(depth):
    return {"type": "null"} if depth == 0 else record(a=nested(depth - 1))


async def test_hostile_schemas_fail_alone_or_are_served(api):
    plain = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "seed": 0}
    expected = (await api.ok("/v1/completions", plain))["choices"]
    for schema, statuses in [
        (nested(40), {400}),
        (chained(5000, lambda next: next), {400}),
        (chained(990, lambda next: {"allOf": [next, {}]}), {200, 400}),
        (chained(990, lambda next: {"type": "array", "items": next}), {200, 400}),
        (chained(24, lambda next: {"anyOf": [next, next]}), {200, 400}),
        ({"type": "array", "minItems": 10**9}, {200, 400}),
        ({"type": "string", "pattern": "("}, {200}),
        ({"$ref": "http://127.0.0.1:1/schema"}, {400}),
        ({"type": "integer", "minimum": 2, "maximum": 1}, {400}),
        ({"enum": ["x" * 600_000]}, {400}),
    ]:
        (status, reply), beside = await asyncio.gather(
            api.post(CHAT, asking_for(schema, max_tokens=8)), api.ok("/v1/completions", plain)
        )
        assert status in statuses, reply
        assert beside["choices"] == expected


@pytest.mark.parametrize(
    "field", [{"stop": "}"}, {"ignore_eos": True}, {"min_tokens": 5}, {"stop_token_ids": [9]}], ids=str
)
async def test_fields_that_would_break_the_promise_are_refused(api, field):
    status, reply = await api.post(CHAT, asking_for({}, **field))
    assert (status, reply["error"]["param"]) == (400, *field)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "b"}}])
async def test_a_forced_call_follows_its_schema_and_has_no_other_key(api, model, choice):
    schemas = {"a": {"properties": {"on": {"type": "boolean"}}}, "b": {"properties": {"n": {"enum": [1, 2]}}}}
    tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()]
    body = {
        "messages": HI,
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "n": 12,
        "seed": 0,
    }
    names = set()
    for reply in (
        await api.ok(
            CHAT, body | {"temperature": 2, "logit_bias": {model.card.tokenizer.encode("a")[-1]: 100}}
        )
    )["choices"]:
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
        [call] = [call["function"] for call in reply["message"]["tool_calls"]]
        jsonschema.validate(
            json.loads(call["arguments"]), schemas[call["name"]] | {"additionalProperties": False}
        )
        names.add(call["name"])
    assert names == ({"a"} if choice == "required" else {"b"})


def grammar_request(id, **fields):
    return Request(
        id, (2, 9), 80, seed=3, grammar=f"start: %json {json.dumps(Owner.model_json_schema())}", **fields
    )


def test_a_constrained_reply_is_the_same_in_a_crowd_and_when_resumed(model):
    [alone] = run(model, grammar_request("a"))
    crowd = [Request(str(i), (2, i), 20, seed=i) for i in range(9)]
    assert run(model, *crowd, grammar_request("a"))[-1].tokens == alone.tokens
    assert run(model, grammar_request("a", generated=tuple(alone.tokens[:17])))[0].tokens == alone.tokens[17:]


def test_steps_go_on_while_a_grammar_compiles(model, monkeypatch):
    released, constraint = threading.Event(), text_reply.Constraint
    monkeypatch.setattr(text_reply, "Constraint", lambda *a: released.wait(60) and constraint(*a))
    model.add(grammar_request("slow"))
    model.add(Request("plain", (2, 9), 5, ignore_eos=True))
    assert [model.step()[0].request_id for _ in range(3)] == ["plain"] * 3
    released.set()
    model.abort("slow")
    model.abort("plain")
    assert not model.busy


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[ab]{3}"}, "[ab]{3}"),
        ({"guided_choice": ["x", "yz"]}, "x|yz"),
        ({"guided_json": {"enum": [1, 2]}}, "1|2"),
        ({"guided_json": '{"enum": [3]}'}, "3"),
        ({"guided_grammar": 'root ::= "a" item\nitem ::= "b" | "c"'}, "a[bc]"),
        ({"structured_outputs": {"grammar": 'start: "a" /[0-9]/'}}, "a[0-9]"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}, "max_tokens": 1},
            r"\{.*",
        ),
    ],
    ids=str,
)
async def test_other_servers_names_for_a_format(api, fields, pattern):
    reply = await api.ok(CHAT, {"messages": HI, "seed": 0} | fields)
    assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])


async def test_stop_token_ids_end_a_reply_even_past_ignore_eos(api):
    body = {
        "prompt": "a",
        "logit_bias": {"300": 100},
        "stop_token_ids": [300],
        "min_tokens": 2,
        "ignore_eos": True,
    }
    reply = await api.ok("/v1/completions", body)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)
