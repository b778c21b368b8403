"""The grammar that a request asks its reply to follow. Slow enough to belong on a thread."""

import json
from collections.abc import Mapping
from functools import cache

import llguidance

from gemma_engine.errors import RequestError
from gemma_engine.sampling.constraint import LIMITS
from serve_app.api.json_schemas import blamed_field, for_llguidance
from serve_app.api.schemas import GenerationBody, JsonSchema

MAX_GRAMMAR_BYTES = 1 << 19


def is_structured(body: GenerationBody) -> bool:
    outputs = body.structured_outputs
    return body.response_format.type != "text" or outputs.regex is not None or outputs.choice is not None


def reply_grammar(body: GenerationBody) -> str | None:
    rule = reply_rule(body)
    return rule and f"start: {rule}"


def reply_rule(body: GenerationBody) -> str | None:
    """The reply's form as an expression in llguidance's Lark, known to compile."""
    if not is_structured(body):
        return None
    form, outputs = body.response_format, body.structured_outputs
    if (form.type != "text") + (outputs.regex is not None) + (outputs.choice is not None) > 1:
        raise RequestError("send only one of response_format, a regex and a choice", "structured_outputs")
    if any(body.stop):
        raise RequestError("stop could cut a structured reply short: leave it out", "stop")
    if outputs.regex is not None:
        return compiled(f"/{llguidance.regex_to_lark(outputs.regex)}/", "structured_outputs.regex")
    if outputs.choice is not None:
        return compiled(" | ".join(map(literal, outputs.choice)), "structured_outputs.choice")
    if form.type == "json_object":
        return json_rule({"type": "object"}, True, "response_format")
    if form.json_schema is None:
        raise RequestError("response_format needs a json_schema with a schema", "response_format.json_schema")
    return json_rule(
        form.json_schema.definition, form.json_schema.strict, "response_format.json_schema.schema"
    )


def json_rule(schema: JsonSchema, strict: bool, param: str) -> str:
    return compiled(f"%json {for_llguidance(schema, strict, param)}", param, schema)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def compiled(rule: str, param: str, schema: JsonSchema | None = None, rules: Mapping[str, str] = {}) -> str:
    """Gives `rule` back if a replica will be able to compile it, with the other `rules` that it names."""
    grammar = lark(rule, rules)
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is larger than the limit of {MAX_GRAMMAR_BYTES >> 10} KiB", param)
    matcher = llguidance.LLMatcher(_bytes(), grammar, log_level=0, limits=LIMITS)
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
