"""Qwen3.5's calls: what its template writes, the grammar takes and the reader gives back."""

import json
from datetime import date

import llguidance
import pytest

from gemma_engine.errors import RequestError
from gemma_engine.loading import open_checkpoint
from gemma_engine.sampling.constraint import grammar_vocabulary
from gemma_engine.text import Call, ChatOptions, Message
from gemma_engine.types import TokenEvent
from serve_app.api.core.choice import chat_choices
from serve_app.api.core.events import CallArguments, Text
from serve_app.api.openai.chat import conversation_of
from serve_app.api.openai.options import options_of
from serve_app.api.openai.schemas import ChatBody
from tests.serve_app.api.client import admission, http_request
from tests.serve_app.api.families import card_with

DEFINITIONS = {
    "size": {"enum": ["1", 2]},
    "Page[int]": {"type": "integer"},
    "point": {"type": "object", "properties": {"x": {"type": "integer"}}},
}
# Each schema with values that fit it, and values that do not.
SCHEMAS = [
    ({"type": "string"}, ["", "12", "True", 'a"b\\\n<parameter=x>\né', "\n", "</parameter>\n"], []),
    ({"type": "integer", "maximum": 9}, [-3, 9], [10, "x", 1.5]),
    ({"type": ["number", "boolean", "null"]}, [-1.5, 2, True, False, None], ["x"]),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["7", "[1]", None], []),
    ({"$ref": "#/$defs/size"}, ["1", 2], [3, "x"]),
    ({"$ref": "#/$defs/Page%5Bint%5D"}, [1], ["x"]),
    ({"anyOf": [{"const": f"zone{number}"} for number in range(300)]}, ["zone299"], []),
    ({"type": "array", "items": {"$ref": "#/$defs/point"}}, [[], [{"x": 1}, {}]], [[1], "x"]),
    ({}, ["text", 3, {"a": [None]}], []),
]


@pytest.fixture(scope="module")
def card(hybrid_model):
    return card_with(open_checkpoint(str(hybrid_model)).tokenizer)


async def choice_for(card, schema, strict=False):
    parameters = {
        "type": "object",
        "properties": {"v": schema, "w": {"type": "string"}},
        "required": ["v"],
        "$defs": DEFINITIONS,
    }
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
    body = ChatBody.model_validate({"messages": [{"role": "user", "content": "?"}], "tools": tools})
    (choice,) = await chat_choices(
        admission(), card, conversation_of(body, card, date.today()), options_of(body, http_request())
    )
    return choice


def as_the_template_writes(card, *calls):
    messages = [
        Message("user", "?"),
        Message("assistant", "Well.", calls=[Call("f", each) for each in calls]),
    ]
    text = card.tokenizer.chat_format.render(messages, ChatOptions())
    return card.tokenizer.encode(text[text.index("Well.") : text.rindex("<|im_end|>")])


def is_allowed(card, choice, tokens):
    matcher = llguidance.LLMatcher(
        grammar_vocabulary(card.tokenizer, 512, {2}), choice.request.grammar, log_level=0
    )
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS)
async def test_values_come_back_with_their_types(card, schema, good, bad):
    for value in good:
        calls, choice = [{"v": value}, {"v": value, "w": "3"}], await choice_for(card, schema)
        tokens = as_the_template_writes(card, *calls)
        assert is_allowed(card, choice, tokens), value
        events = [each for token in tokens for each in choice.read(TokenEvent("a", [token]))]
        assert "".join(each.text for each in events if isinstance(each, Text)) == "Well."
        texts = [
            "".join(each.text for each in events if isinstance(each, CallArguments) and each.number == n)
            for n in (0, 1)
        ]
        assert texts == [json.dumps(each, ensure_ascii=False) for each in calls]
    for arguments in [{}, {"w": "x"}, *({"v": value} for value in bad)]:
        assert not is_allowed(card, choice, as_the_template_writes(card, arguments)), arguments


async def test_a_pattern_is_refused_only_if_strict(card):
    await choice_for(card, schema := {"type": "string", "pattern": "^a+$"})
    with pytest.raises(RequestError, match=r"at properties\.v: this model's calls can limit a string only"):
        await choice_for(card, schema, strict=True)


async def test_a_union_too_wide_to_enforce_is_refused_if_strict(card):
    with pytest.raises(RequestError, match=r"at properties\.v: it has too many alternatives"):
        await choice_for(card, {"anyOf": [{"const": number} for number in range(300)]}, strict=True)
