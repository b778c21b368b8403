"""A client's JSON schema, checked and made ready for llguidance."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from gemma_engine.errors import RequestError
from serve_app.api.core.schema import JsonSchema

MAX_SCHEMA_DEPTH = 64  # of JSON, in which an object inside an object takes two levels
MAX_SCHEMA_REFERENCES = 1000  # a chain of them is nesting too

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def for_llguidance(schema: JsonSchema, strict: bool, param: str) -> str:
    """Unless `strict`, what cannot be enforced is ignored. Separators are fixed, so a reply cannot idle."""
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": not strict,
    }
    return json.dumps(checked(schema, param) | {"x-guidance": options})


def checked(schema: JsonSchema, param: str) -> JsonSchema:
    """The schema as it is to be enforced, if it is within the limits."""
    if _depth(schema) > MAX_SCHEMA_DEPTH:
        raise RequestError(f"{param} is nested beyond the limit of {MAX_SCHEMA_DEPTH} levels", param)
    if json.dumps(schema).count('"$ref"') > MAX_SCHEMA_REFERENCES:
        raise RequestError(f"{param} has more than the limit of {MAX_SCHEMA_REFERENCES} references", param)
    return _closed(schema)


def blamed_field(schema: JsonSchema, complaint: str) -> str | None:
    """llguidance names the keyword or format that it cannot enforce, but not where it stands."""
    for path, part in _parts(schema):
        if any(f'"{key}"' in complaint for key in part) or f"format: {part.get('format')}" in complaint:
            return ".".join(path) or None
    return None


def _closed(schema: JsonSchema) -> JsonSchema:
    """A copy whose objects admit no undeclared key, unless they say that they do, or may need one."""
    schema = copy.deepcopy(schema)
    for path, part in _parts(schema):
        declared, required = part.get("properties"), part.get("required", [])
        is_whole = "allOf" not in path and not part.keys() & {
            "allOf",
            "anyOf",
            "oneOf",
            "$ref",
            "minProperties",
        }
        if is_whole and isinstance(declared, dict) and isinstance(required, list):
            part.setdefault("additionalProperties", not declared.keys() >= set(map(str, required)))
    return schema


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
