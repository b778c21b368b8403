"""The forms that a reply can be held to.

A `rule` is an expression in llguidance's Lark, known to compile. Checking that belongs on a thread.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import llguidance
from llguidance import gbnf_to_lark

from gemma_engine.errors import RequestError
from gemma_engine.sampling.constraint import LIMITS
from serve_app.api.core.json_schemas import (
    blamed_field,
    check_keywords,
    checked,
    constraints,
    for_llguidance,
    leave_out,
)
from serve_app.api.core.schema import JsonSchema

MAX_GRAMMAR_BYTES = 1 << 19

T = TypeVar("T")


@dataclass(frozen=True)
class JsonFormat:
    param: str  # where the request says so, for messages
    schema: JsonSchema
    strict: bool = True
    description: str | None = None  # with None, the model is not shown the schema

    def rule(self) -> str:
        check_keywords(self.schema, self.param)
        return json_rule(self.schema, self.strict, self.param)


@dataclass(frozen=True)
class RegexFormat:
    param: str
    pattern: str

    def rule(self) -> str:
        return compiled(f"/{llguidance.regex_to_lark(self.pattern)}/", self.param)


@dataclass(frozen=True)
class ChoiceFormat:
    param: str
    choices: Sequence[str]

    def rule(self) -> str:
        return compiled(" | ".join(map(literal, self.choices)), self.param)


@dataclass(frozen=True)
class GrammarFormat:
    param: str
    text: str  # in Lark or in llama.cpp's GBNF

    def rule(self) -> str:
        if len(self.text) > MAX_GRAMMAR_BYTES:
            raise _too_large(self.param)
        try:
            text = gbnf_to_lark.any_to_lark(self.text)
        except Exception as error:  # its parser raises the base class
            raise RequestError(
                f"{self.param} is neither Lark nor GBNF: {str(error)[:300]}", self.param
            ) from None
        return compiled(f"%lark {{\n{text}\n}}", self.param)


OutputFormat = JsonFormat | RegexFormat | ChoiceFormat | GrammarFormat


def json_rule(schema: JsonSchema, strict: bool, param: str) -> str:
    def write(schema: JsonSchema) -> str:
        return compiled(f"%json {for_llguidance(schema, strict)}", param, schema)

    return enforcing(write, schema, strict, param)


def enforcing(write: Callable[[JsonSchema], T], schema: JsonSchema, strict: bool, param: str) -> T:
    """If `write` fails on a constraint, such as a regex that looks ahead, that is named or else left out."""
    if len(json.dumps(schema, ensure_ascii=False)) > MAX_GRAMMAR_BYTES:
        raise _too_large(param)
    schema = checked(schema, param)
    try:
        return write(schema)
    except RequestError:
        is_changed = False
        for path, part, keyword, alone in list(constraints(schema)):
            complaint = _complaint(f"start: %json {for_llguidance(alone, strict)}")
            if complaint and strict:
                raise RequestError(
                    f"{param} cannot be enforced at {'.'.join((*path, keyword))}: {complaint}", param
                ) from None
            if complaint:
                is_changed = True
                leave_out(part, keyword)
        if not is_changed:
            raise
    return write(schema)


class GrammarSize:
    """Refuses a grammar of many parts as soon as they pass the limit, and not once all are compiled."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._characters = 0

    def add(self, part: str) -> str:
        self._characters += len(part)
        if self._characters > MAX_GRAMMAR_BYTES:
            raise _too_large(self._param)
        return part


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def compiled(rule: str, param: str, schema: JsonSchema | None = None, rules: Mapping[str, str] = {}) -> str:
    """Gives `rule` back if a replica will be able to compile it, with the other `rules` that it names."""
    grammar = lark(rule, rules)
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise _too_large(param)
    if complaint := _complaint(grammar):
        field = blamed_field(schema, complaint) if schema else None
        raise RequestError(f"{param} cannot be enforced{f' at {field}' if field else ''}: {complaint}", param)
    return rule


def lark(start: str, rules: Mapping[str, str]) -> str:
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())


def _complaint(grammar: str) -> str:
    # The model's special tokens lie beyond the vocabulary that this is checked with.
    matcher = llguidance.LLMatcher(
        _bytes(), re.sub(r"<\[\d+\]>", "<[256]>", grammar), log_level=0, limits=LIMITS
    )
    matcher.compute_bitmask()
    first, *rest = matcher.get_error().strip().splitlines() or [""]
    # A regex's fault comes after a drawing of where it is.
    return (first + "".join(line.removeprefix("error:") for line in rest if line.startswith("error:")))[:500]


def _too_large(param: str) -> RequestError:
    return RequestError(f"{param} is larger than the limit of {MAX_GRAMMAR_BYTES >> 10} KiB", param)


@cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
