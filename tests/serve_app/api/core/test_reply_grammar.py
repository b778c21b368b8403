"""What the grammar of a reply lets through, with jsonschema as the judge of arguments."""

import json
import random
from dataclasses import replace
from datetime import date

import jsonschema
import llguidance
import numpy as np
import pytest

from gemma_engine.errors import RequestError
from gemma_engine.sampling.constraint import grammar_vocabulary
from gemma_engine.types import TokenEvent
from serve_app.api.core.choice import chat_choices
from serve_app.api.core.events import CallArguments
from serve_app.api.openai.chat import conversation_of
from serve_app.api.openai.options import options_of
from serve_app.api.openai.schemas import ChatBody
from tests.conversations import ASK, TOOLS, calling, result
from tests.fake_engine import CARD
from tests.serve_app.api.client import admission, http_request
from tests.serve_app.api.families import gemma4_card, qwen_card

GEMMA = gemma4_card()
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
# Each schema with values that fit it, and values that do not.
SCHEMAS = [
    ({"type": "string"}, ["", 'a"b\\\n{,:}é'], [1, None]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["éa", "a\nb"], ["é", "abcd"]),
    ({"type": "string", "pattern": "^a/\\d+$"}, ["a/12"], ["xa/1", "a/1x"]),
    ({"type": "string", "pattern": "b+", "maxLength": 4}, ["abc"], ["ac"]),
    ({"type": "string", "format": "date"}, ["2026-12-26"], ["2026-13-01"]),
    ({"type": "integer", "minimum": -3, "exclusiveMaximum": 120}, [-3, 0, 119], [120, 1.5, "1"]),
    ({"type": ["number", "boolean", "null"]}, [-1.5, 2, 1e-07, True, None], ["x"]),
    ({"enum": ["", "a b", 3, {"b": [], "A": None}]}, ["", "a b", 3, {"A": None, "b": []}], ["a", 4]),
    ({"const": False}, [False], [True]),
    (
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        [[True] * 2, [True] * 3],
        [[True], [True] * 4, []],
    ),
    ({"type": "array", "maxItems": 0}, [[]], [[1]]),
    (
        {"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": False},
        [[], [1], [1, 2]],
        [[2], [1, 2, 3]],
    ),
    (
        {"type": "object", "properties": {"b": {"const": 1}, "C": {"const": 2}, "a b": {"const": 3}}},
        [{}, {"C": 2}, {"a b": 3, "C": 2}],
        [{"d": 1}],
    ),
    (
        {
            "type": "object",
            "properties": {"a": {"const": 1}, "m": {"const": 2}, "z": {"const": 3}},
            "required": ["m"],
        },
        [{"m": 2}, {"a": 1, "m": 2, "z": 3}],
        [{}, {"a": 1, "z": 3}],
    ),
    (
        {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": {"type": "null"}},
        [{"a": 1, "ab": None}, {"x": None}],
        [{"a": None}, {"x": 1}],
    ),
    ({"type": "object", "properties": {"xml:lang": {"const": 1}}, "required": ["xml:lang"]}, [], [{}]),
    ({"$ref": "#/$defs/node"}, [{"next": {"next": None}}], [{"next": 1}]),
    ({"allOf": [{"type": "integer"}, {"minimum": 5}]}, [5], [4]),
    ({}, [{"k": [1, "s", {"n": None}]}], []),
]


async def choice_for(card, **fields):
    body = ChatBody.model_validate({"messages": [ASK]} | fields)
    return (
        await chat_choices(
            admission(), card, conversation_of(body, card, date.today()), options_of(body, http_request())
        )
    )[0]


def matcher_for(card, choice):
    vocabulary = grammar_vocabulary(card.tokenizer, 494, card.stop_tokens)
    return llguidance.LLMatcher(vocabulary, choice.request.grammar, log_level=0)


def accepts(card, choice, text):
    matcher = matcher_for(card, choice)
    return matcher.consume_tokens(card.tokenizer.encode(text)) and matcher.is_accepting()


def one_tool(schema, strict=True):
    parameters = {"type": "object", "properties": {"v": schema}, "required": ["v"], "$defs": {"node": NODE}}
    return {
        "tools": [{"function": {"name": "f", "parameters": parameters, "strict": strict}}],
        "tool_choice": "required",
    }


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS, ids=[str(each[0]) for each in SCHEMAS])
async def test_gemmas_notation_holds_arguments_to_their_schema(schema, good, bad):
    fields, syntax = one_tool(schema) | {"parallel_tool_calls": False}, GEMMA.tokenizer.calls
    choice = await choice_for(GEMMA, **fields)
    for value in good + bad:
        assert accepts(GEMMA, choice, syntax.write("f", syntax.write_value({"v": value}))) == any(
            value is each for each in good
        ), value

    chance, finished = random.Random(0), 0
    for _ in range(20):  # random walks, with a liking for what ends a value
        choice, tokens = await choice_for(GEMMA, **fields), []
        matcher = matcher_for(GEMMA, choice)
        while len(tokens) < 300 and not matcher.is_accepting():
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            )
            weights = [
                40 if GEMMA.tokenizer.decode([token]) in ('<|"|>', ":", "]", "}", "b") else 1
                for token in allowed
            ]
            tokens += chance.choices(allowed.tolist(), weights)
            assert matcher.consume_token(tokens[-1])
        if matcher.is_accepting():
            events = choice.read(TokenEvent("", [*tokens, 50], finish_reason="stop"))
            arguments = json.loads(
                "".join(event.text for event in events if isinstance(event, CallArguments))
            )
            jsonschema.validate(arguments, fields["tools"][0]["function"]["parameters"])
            finished += 1
    assert finished > 10


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "at properties.v: uniqueItems is not supported"),
        ({"type": "string", "format": "email"}, "at properties.v: the format 'email' is not supported"),
    ],
)
async def test_what_cannot_be_enforced_is_refused_only_if_strict(schema, message):
    await choice_for(GEMMA, **one_tool(schema, strict=False))
    with pytest.raises(RequestError, match=message):
        await choice_for(GEMMA, **one_tool(schema))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"$ref": "#/nowhere"},
        {"$ref": "other.json"},
        {"enum": []},
        {"anyOf": 3},
        {"anyOf": []},
        7,
        False,
        {"type": "string", "maxLength": "/ | /"},
        {"type": "array", "maxItems": "9"},
        {"$ref": "#/properties/v"},
        {"type": []},
        {"type": "array", "minItems": 3, "maxItems": 2},
    ],
    ids=str,
)
async def test_a_broken_schema_is_refused(schema):
    with pytest.raises(RequestError, match=r"tools\.f\.parameters cannot be enforced"):
        await choice_for(GEMMA, **one_tool(schema, strict=False))


NOW, THOUGHT = "<|tool_call>call:now{}<tool_call|>", "<|channel>thought\nFree {text\n<channel|>"
ON, JSON = {"reasoning_effort": "low"}, {"response_format": {"type": "json_object"}}
AFTER_A_RESULT = {"messages": [ASK, calling(("now", {})), result(0, "noon")]}


@pytest.mark.parametrize(
    ("fields", "text", "allowed"),
    [
        (JSON | ON, THOUGHT + "{}", True),
        (JSON | ON, "{}", True),
        (JSON | ON, THOUGHT + "Text", False),
        (JSON | ON, THOUGHT, False),
        (JSON, THOUGHT + "{}", False),
        (JSON, "<|channel>thought\n<channel|>{}", True),
        (JSON | ON | AFTER_A_RESULT, "Free\n<channel|>{}", True),
        (JSON | ON | AFTER_A_RESULT, "{}", False),
        ({"tools": TOOLS}, "Just text", True),
        ({"tools": TOOLS} | ON, f"{THOUGHT}First, {NOW}{NOW}", True),
        ({"tools": TOOLS} | ON, THOUGHT, True),
        ({"tools": TOOLS}, "<|tool_call>call:other{}<tool_call|>", False),
        ({"tools": TOOLS, "parallel_tool_calls": False}, NOW * 2, False),
        ({"tools": TOOLS, "tool_choice": "required"} | ON, THOUGHT + NOW, True),
        ({"tools": TOOLS, "tool_choice": "required"} | ON, THOUGHT + "Text", False),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}}, NOW, False),
    ],
)
async def test_only_what_follows_the_thinking_is_constrained(fields, text, allowed):
    assert accepts(GEMMA, await choice_for(GEMMA, **fields), text) == allowed


async def test_qwens_grammar(templates):
    card, call = qwen_card(templates["qwen3"]), '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    free = await choice_for(card, tools=TOOLS)
    assert accepts(card, free, f"<think>\nHm.\n</think>\n\nWait.\n{call}\n{call}")
    assert not accepts(card, free, call.replace("{}", '{"a": 1}'))
    assert not accepts(card, await choice_for(card, **JSON), "<think>\n</think>\n\n{}")
    always = qwen_card(templates["qwen3_thinking_2507"])
    assert accepts(always, await choice_for(always, **JSON), "Hm.\n</think>\n\n{}")
    assert accepts(always, await choice_for(always, **JSON, reasoning_effort="none"), "{}")


@pytest.mark.parametrize("card", [GEMMA, replace(CARD, context=8192)], ids=["bare", "json"])
@pytest.mark.parametrize("pattern", ["^(?!a)", r"(a)\1", "("])
async def test_a_constraint_that_cannot_be_enforced_is_named_or_else_left_out(card, pattern):
    rest = {"type": "string", "maxLength": 3}
    lenient, plain = [
        await choice_for(card, **one_tool(each, strict=False)) for each in (rest | {"pattern": pattern}, rest)
    ]
    assert lenient.request.grammar == plain.request.grammar
    with pytest.raises(
        RequestError, match=r"cannot be enforced at properties\.v\.pattern: .*(not supported|unclosed)"
    ):
        await choice_for(card, **one_tool(rest | {"pattern": pattern}, strict=True))
