"""A client's JSON schema, checked and made ready for llguidance."""

import copy
import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from gemma_engine.errors import RequestError
from serve_app.api.core.schema import JsonSchema

MAX_SCHEMA_DEPTH = 64  # of JSON, in which an object inside an object takes two levels
MAX_SCHEMA_REFERENCES = 1000  # a chain of them is nesting too

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_CONSTRAINTS = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "array": ("minItems", "maxItems"),
    "object": ("patternProperties", "minProperties", "maxProperties"),
}
_KEYWORDS = {
    *("type", "enum", "const", "properties", "required", "$ref", "not", "if", "contains", "uniqueItems"),
    *("propertyNames", "dependentRequired", *_NESTED, *chain(*_CONSTRAINTS.values())),
}
_REMARKS = ("title", "description", "default", "examples", "$comment")
_NOTES = {*_REMARKS, "$schema", "$id", "$defs", "definitions"}
_VALUE_TYPES = {"pattern": str, "format": str, "patternProperties": dict}


def for_llguidance(schema: JsonSchema, strict: bool) -> str:
    """Unless `strict`, what cannot be enforced is ignored. Separators are fixed, so a reply cannot idle."""
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": not strict,
    }
    return json.dumps(schema | {"x-guidance": options})


def check_keywords(schema: JsonSchema, param: str) -> None:
    """JSON Schema ignores unknown keys, so an example, or a schema in a wrapper, would allow any reply."""
    unknown = [
        key for key in schema if key not in _KEYWORDS and key not in _NOTES and not key.startswith("x-")
    ]
    if unknown and schema.keys().isdisjoint(_KEYWORDS):
        remedy = 'send what is under "schema"' if "schema" in schema else 'start with "type" and "properties"'
        raise RequestError(
            f"{param} has {unknown[0][:100]!r}, and no keyword of JSON Schema: {remedy}", param
        )


def checked(schema: JsonSchema, param: str) -> JsonSchema:
    """The schema as it is to be enforced, if it is within the limits."""
    if _depth(schema) > MAX_SCHEMA_DEPTH:
        raise RequestError(f"{param} is nested beyond the limit of {MAX_SCHEMA_DEPTH} levels", param)
    if json.dumps(schema).count('"$ref"') > MAX_SCHEMA_REFERENCES:
        raise RequestError(f"{param} has more than the limit of {MAX_SCHEMA_REFERENCES} references", param)
    schema = copy.deepcopy(schema)
    _drop_remarks(schema)
    _close_objects(schema)
    return schema


def constraints(schema: JsonSchema) -> Iterator[tuple[tuple[str, ...], JsonSchema, str, JsonSchema]]:
    """Each keyword that only narrows a type: its part's path, that part, itself, and a schema of it alone."""
    for path, part in _parts(schema):
        for kind, keywords in _CONSTRAINTS.items():
            for keyword in filter(part.__contains__, keywords):
                value = part[keyword]
                # One of the wrong type is a mistake in the schema, and not a limit of ours.
                if isinstance(value, _VALUE_TYPES.get(keyword, (int, float))):
                    value = dict.fromkeys(value, True) if isinstance(value, dict) else value
                    yield path, part, keyword, {"type": kind, keyword: value}


def leave_out(part: JsonSchema, keyword: str) -> None:
    del part[keyword]
    if keyword == "patternProperties":  # or its keys would be forbidden
        part["additionalProperties"] = True


def blamed_field(schema: JsonSchema, complaint: str) -> str | None:
    """llguidance names the keyword or format that it cannot enforce, but not where it stands."""
    for path, part in _parts(schema):
        if any(f'"{key}"' in complaint for key in part) or f"format: {part.get('format')}" in complaint:
            return ".".join(path) or None
    return None


def _drop_remarks(schema: JsonSchema) -> None:
    """They allow and forbid nothing, yet would be copied into each branch of a union beside them."""
    for _, part in _parts(schema):
        for keyword in _REMARKS:
            part.pop(keyword, None)


def _close_objects(schema: JsonSchema) -> None:
    """Make them admit no undeclared key, unless they say that they do, or may need one."""
    for path, part in _parts(schema):
        declared = part.get("properties")
        required = part.get("required", [])
        is_whole = "allOf" not in path and not part.keys() & {
            "allOf",
            "anyOf",
            "oneOf",
            "$ref",
            "minProperties",
        }
        if is_whole and isinstance(declared, dict) and isinstance(required, list):
            part.setdefault("additionalProperties", not declared.keys() >= set(map(str, required)))


def _parts(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], JsonSchema]]:
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _parts(item, (*path, str(index)))
    elif isinstance(schema, dict):
        yield path, schema
        for key in _NESTED:
            yield from _parts(schema.get(key), (*path, key))
        for key in _BY_NAME:
            for name, item in schema[key].items() if isinstance(schema.get(key), dict) else ():
                yield from _parts(item, (*path, key, name))


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
