"""Below its limits, a request costs no more than its size says. Work is counted in lines of Python."""

import json
import sys

import pytest
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemma_engine.errors import RequestError
from gemma_engine.loading import open_checkpoint
from gemma_engine.text import Call, ChatOptions, Message, template_loops
from gemma_engine.text.template import JinjaFormat, _fields
from serve_app.api.core import output_format
from serve_app.api.core.conversation.turns import Turn, with_results
from serve_app.api.core.reply_grammar import reply_grammar
from serve_app.api.core.tools.toolset import Tool, ToolCall, Toolset
from serve_app.api.openai.responses.history import with_updates
from tests.serve_app.api.families import card_with, gemma4_card


def lines_in(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


def many_messages(count):
    return [Message("assistant" if number % 2 else "user", str(number)) for number in range(count + 1)]


def many_turns_with_calls(count):
    exchange = [Message("assistant", "", calls=[Call("f", {})]), Message("tool", "done")]
    return [Message("user", "?"), *exchange * count]


def many_parallel_calls(count):
    calls = [Call(f"f{number}", {}) for number in range(count)]
    results = [Message("tool", str(number), answers=number) for number in range(count)]
    return [Message("user", "?"), Message("assistant", "", calls=calls), *results]


HISTORIES = many_messages, many_turns_with_calls, many_parallel_calls


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10", "qwen3", "qwen3_5_nothink"])
def test_a_template_takes_twice_the_work_for_twice_the_history_and_writes_what_jinja_does(
    templates, name, history
):
    ours = JinjaFormat(templates[name], {})
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    expected = jinja.from_string(templates[name]).render(
        messages=list(map(_fields, history(20))), add_generation_prompt=True
    )
    assert ours.render(history(20), ChatOptions()) == expected

    once, twice = (lines_in(lambda n=n: ours.render(history(n), ChatOptions())) for n in (100, 200))
    assert twice < 2.1 * once


def test_a_template_that_is_slow_in_another_way_is_stopped(monkeypatch):
    monkeypatch.setattr(template_loops, "MOST_LOOP_STEPS", 1000)
    square = JinjaFormat("{% for a in messages %}{% for b in messages %}.{% endfor %}{% endfor %}", {})
    assert square.render(many_messages(9), ChatOptions()) == "." * 100
    with pytest.raises(RequestError, match="more messages than the model's chat template can render"):
        square.render(many_messages(40), ChatOptions())


@pytest.mark.parametrize("call_id", ["", "same"])
def test_results_without_ids_of_their_own_find_their_calls_in_one_pass(call_id):
    def work(count):
        calls = Turn("assistant", "", [ToolCall("f", "{}", call_id)] * count)
        turns = [calls, *(Turn("tool", str(number), call_id=call_id) for number in range(count))]
        ((_, results),) = with_results(turns)
        assert [each.text for each in results] == list(map(str, range(count)))

    assert lines_in(lambda: work(400)) < 2.1 * lines_in(lambda: work(200))


def grammar_for(card, parameters, count=1):
    tools = [Tool.of(f"f{number}", "", parameters, strict=False) for number in range(count)]
    return reply_grammar(card.tokenizer, None, Toolset(tools))


@pytest.fixture
def spelt(monkeypatch):
    """The lengths of the JSON that has been written."""
    lengths = []
    dumps = json.dumps

    def counting(*arguments, **options):
        text = dumps(*arguments, **options)
        lengths.append(len(text))
        return text

    monkeypatch.setattr(json, "dumps", counting)
    return lengths


WIDE = [{"const": number} for number in range(200)]


def test_a_description_is_not_copied_into_each_branch_of_a_union(hybrid_model, spelt):
    parameters = {"properties": {"a": {"description": "x" * 100_000, "anyOf": WIDE}}}
    for card in (gemma4_card(), card_with(open_checkpoint(str(hybrid_model)).tokenizer)):
        spelt.clear()
        assert '"199"' in grammar_for(card, parameters)
        assert sum(spelt) < 1_000_000


def test_a_union_that_would_square_its_schema_is_refused_early(spelt):
    beside = {"pattern": "x" * 100_000, "anyOf": WIDE * 10}
    with pytest.raises(RequestError, match="too many combinations"):
        grammar_for(gemma4_card(), {"properties": {"a": beside}})
    assert sum(spelt) < 20_000_000  # of 200 million


def test_tools_are_refused_as_soon_as_their_grammar_is_too_large(monkeypatch):
    compiled = []
    monkeypatch.setattr(output_format, "_complaint", lambda grammar: compiled.append(grammar) or "")
    with pytest.raises(RequestError, match="tools is larger than the limit"):
        grammar_for(gemma4_card(), {"properties": {"a": {"const": "x" * 200_000}}}, count=128)
    assert len(compiled) == 3


def test_a_namespace_that_grows_item_by_item_is_gathered_in_one_pass():
    def work(count):
        namespaces = ({"type": "namespace", "name": "mcp", "tools": [{"name": str(n)}]} for n in range(count))
        items = [{"type": "additional_tools", "tools": [each]} for each in namespaces]
        (namespace,) = with_updates({"input": items})["tools"]
        assert namespace["tools"] == [{"name": str(n)} for n in range(count)]

    assert lines_in(lambda: work(400)) < 2.1 * lines_in(lambda: work(200))
