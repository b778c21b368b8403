"""The grammar of a whole reply: perhaps a thought, which is free, and then an answer or calls."""

from typing import Literal

from gemma_engine.text import Tokenizer
from gemma_engine.text.markup import CallSyntax
from serve_app.api.core.output_format import GrammarSize, OutputFormat, compiled, json_rule, lark, literal
from serve_app.api.core.tools.bare_notation import bare_rules
from serve_app.api.core.tools.tagged_notation import tagged_rules
from serve_app.api.core.tools.toolset import OUR_CALLS, Tool, Toolset

MAX_CALLS = 16  # in one reply; a small model may otherwise repeat itself to the end of the context

# What the prompt leaves of the thought: nothing, an empty one at most, the choice of one, or its end.
Thought = Literal["none", "empty", "optional", "open"]

_TEXT = {"TEXT": r"/(.|\n)*/"}  # which no special token is part of


def reply_grammar(
    tokenizer: Tokenizer,
    answer: OutputFormat | None,
    toolset: Toolset | None = None,
    thought: Thought = "none",
) -> str | None:
    """`answer` is the form of a reply that calls nothing."""
    if toolset:
        start, rules = _answer_or_calls(tokenizer, toolset, answer)
    elif answer:
        start = answer.rule()
        rules = {}
    else:
        return None
    if (syntax := tokenizer.thoughts) and thought != "none":
        opening = _token(tokenizer, syntax.open)
        closing = f"{_token(tokenizer, syntax.close)} {_text(syntax.gap)}"
        before = {
            "empty": f"({opening} {literal(syntax.label)} {closing})?",
            "optional": f"({opening} TEXT {closing})?",
            "open": f"TEXT {closing}",
        }[thought]
        rules = rules | _TEXT | {"reply": start}
        start = f"{before} reply"
    return lark(start, rules)


def _answer_or_calls(
    tokenizer: Tokenizer, toolset: Toolset, answer: OutputFormat | None
) -> tuple[str, dict[str, str]]:
    syntax = tokenizer.calls or OUR_CALLS
    opening, closing = (
        _token(tokenizer, end) if tokenizer.calls else literal(end) for end in (syntax.open, syntax.close)
    )
    rules: dict[str, str] = {}
    calls = []
    size = GrammarSize("tools")
    for number, tool in enumerate(toolset.callable):
        own = _arguments(tokenizer, syntax, tool, f"tool{number}")
        size.add("".join(own.values()))
        rules |= own
        calls.append(f"{literal(syntax.before_name + tool.name + syntax.after_name)} tool{number}")
    more = f" ({_text(syntax.separator)} {opening} call){{0,{MAX_CALLS - 1}}}" if toolset.parallel else ""
    rules |= {
        "call": f"({' | '.join(calls)}) {_text(syntax.after_arguments)} {closing}",
        "calls": f"call{more}",
    }

    answer_rule = answer and answer.rule()
    if toolset.required:
        start = f"{opening} calls"
    elif answer_rule:
        start = f"{opening} calls | {answer_rule}"
    elif tokenizer.calls:  # free text, until the model opens a call
        start = f"TEXT ({opening} calls)?"
        rules = rules | _TEXT
    else:
        start = "TEXT | opening calls"
        rules = rules | _TEXT | {"opening[lazy]": f"TEXT {opening}"}
    return compiled(start, "tools", rules=rules), rules


def _arguments(tokenizer: Tokenizer, syntax: CallSyntax, tool: Tool, name: str) -> dict[str, str]:
    schema = {"properties": {}, **tool.parameters, "type": "object"}
    param = f"tools.{tool.name}.parameters"
    if syntax.has_tags:
        return tagged_rules(name, schema, tool.strict, param)
    if syntax.quote:
        return bare_rules(name, schema, _token(tokenizer, syntax.quote), tool.strict, param)
    return {name: json_rule(schema, tool.strict, param)}


def _token(tokenizer: Tokenizer, marker: str) -> str:
    return f"<[{tokenizer.special_id(marker)}]>"


def _text(text: str) -> str:
    return literal(text) if text else ""
