"""The forms that a reply can be held to.

A `rule` is an expression in llguidance's Lark, known to compile. Checking that belongs on a thread.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import llguidance

from gemma_engine.errors import RequestError
from gemma_engine.sampling.constraint import LIMITS
from serve_app.api.core.json_schemas import blamed_field, for_llguidance
from serve_app.api.core.schema import JsonSchema

MAX_GRAMMAR_BYTES = 1 << 19


@dataclass(frozen=True)
class JsonFormat:
    param: str  # where the request says so, for messages
    schema: JsonSchema
    strict: bool = True
    description: str | None = None  # with None, the model is not shown the schema

    def rule(self) -> str:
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


OutputFormat = JsonFormat | RegexFormat | ChoiceFormat


def json_rule(schema: JsonSchema, strict: bool, param: str) -> str:
    return compiled(f"%json {for_llguidance(schema, strict, param)}", param, schema)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def compiled(rule: str, param: str, schema: JsonSchema | None = None, rules: Mapping[str, str] = {}) -> str:
    """Gives `rule` back if a replica will be able to compile it, with the other `rules` that it names."""
    grammar = lark(rule, rules)
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is larger than the limit of {MAX_GRAMMAR_BYTES >> 10} KiB", param)
    # The model's special tokens lie beyond the vocabulary that this is checked with.
    matcher = llguidance.LLMatcher(
        _bytes(), re.sub(r"<\[\d+\]>", "<[256]>", grammar), log_level=0, limits=LIMITS
    )
    matcher.compute_bitmask()
    if matcher.is_error():
        complaint = matcher.get_error().strip().splitlines()[0][:500]
        field = blamed_field(schema, complaint) if schema else None
        raise RequestError(f"{param} cannot be enforced{f' at {field}' if field else ''}: {complaint}", param)
    return rule


def lark(start: str, rules: Mapping[str, str]) -> str:
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())


@cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
