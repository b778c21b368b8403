"""A tool's JSON schema in the few keywords that Gemma 4's template shows.

It knows no reference, no union and no list of types, and would show such a parameter with no type or fields.
The grammar is still made from the schema as it was sent.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gemma_engine.text.json_schema import TYPE_NAMES, referred

Schema = dict[str, Any]

# References can make a schema exponentially larger. Past any limit, a part is shown by its type alone.
MOST_GROWTH = 8  # times its size
SMALL_SCHEMA = 2048  # characters; a smaller one may grow as much as one of this size
MOST_ADDED = 1 << 18  # characters, to all of a request's tools
MOST_DEPTH = 24

_OTHER_TYPES = "otherTypes"  # of a union, until they join its description
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_DROPPED = {*_COMBINING, _OTHER_TYPES, "const", "$defs", "definitions"}


def plain_tools(tools: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    spare = MOST_ADDED
    for tool in tools:
        function = tool["function"]
        if not (schema := function.get("parameters")):
            yield tool
            continue
        size = len(json.dumps(schema))
        allowance = min(MOST_GROWTH * max(size, SMALL_SCHEMA), size + spare)
        resolver = _Resolver(schema, allowance)
        parameters = resolver.plain(schema, ("#",)) | {"type": "object"}
        spare -= max(0, allowance - resolver.characters_left - size)
        yield {**tool, "function": {**function, "parameters": parameters}}


class _Resolver:
    def __init__(self, root: Schema, characters: int) -> None:
        self.characters_left = characters  # for what references bring in
        self._root = root

    def plain(self, schema: Any, path: tuple[str, ...]) -> Schema:
        """`path` has a step for each level above it: the reference that was followed there, if any."""
        if not isinstance(schema, dict):
            return {}
        if len(path) > MOST_DEPTH:
            return _outline(schema)
        below = (*path, "")
        parts = [self._referred(schema["$ref"], path)] if isinstance(schema.get("$ref"), str) else []
        parts += [self.plain(each, below) for each in _listed(schema.get("allOf"))]
        if branches := _listed(schema.get("anyOf")) or _listed(schema.get("oneOf")):
            parts.append(_either([self.plain(each, below) for each in branches]))
        return _typed(_both([*parts, self._own(schema, below)]))

    def _own(self, schema: Schema, below: tuple[str, ...]) -> Schema:
        own = {key: value for key, value in schema.items() if key not in _DROPPED}
        if "const" in schema:
            own["enum"] = [schema["const"]]
        if isinstance(properties := own.pop("properties", None), dict):
            own["properties"] = {name: _shown(self.plain(each, below)) for name, each in properties.items()}
        items = [*_listed(own.pop("prefixItems", None)), *_listed(own.pop("items", None))]
        if items:
            own["items"] = _either([self.plain(each, below) for each in items])
        if isinstance(kinds := own.get("type"), list):
            own |= {"nullable": True} if "null" in kinds else {}
            first, *others = [str(kind) for kind in kinds if kind != "null"] or ["null"]
            own |= {"type": first} | ({_OTHER_TYPES: others} if others else {})
        if not isinstance(own.get("required", []), list):
            del own["required"]
        return own

    def _referred(self, reference: str, path: tuple[str, ...]) -> Schema:
        try:
            target = referred(self._root, reference)
        except (LookupError, TypeError, ValueError):  # which the grammar will refuse, and name
            return {}
        if reference in path or not self.characters_left:
            return _outline(target)
        self.characters_left = max(0, self.characters_left - len(json.dumps(target)))
        return self.plain(target, (*path, reference))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else []


def _outline(schema: Any) -> Schema:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind if isinstance(kind, str) else "object"}


def _typed(schema: Schema) -> Schema:
    """With the type that its other keywords imply."""
    values = _listed(schema.get("enum"))
    if "type" in schema:
        return schema
    if "properties" in schema or "items" in schema:
        return schema | {"type": "object" if "properties" in schema else "array"}
    return schema | {"type": TYPE_NAMES.get(type(values[0]), "null")} if values else schema


def _shown(schema: Schema) -> Schema:
    """The template takes an object's other keywords for its fields, and shows only a string's values."""
    if others := schema.pop(_OTHER_TYPES, None):
        schema = _remarked(schema, f"It may also be: {', '.join(others)}.")
    if schema.get("type") == "object":
        return {"properties": {}} | schema
    if schema.get("enum") and schema.get("type") != "string":
        return _remarked(schema, f"One of: {json.dumps(schema['enum'], ensure_ascii=False)}.")
    return schema


def _remarked(schema: Schema, remark: str) -> Schema:
    return schema | {"description": f"{schema.get('description') or ''} {remark}".lstrip()}


def _both(parts: list[Schema]) -> Schema:
    merged = {key: value for part in parts for key, value in part.items()}
    if "properties" in merged:
        merged["properties"] = {key: each for part in parts for key, each in _properties(part).items()}
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(name for part in parts for name in _required(part)))
    return merged


def _either(branches: list[Schema]) -> Schema:
    """The first type among them, with all that its branches allow. The other types are only named."""
    others = [each for each in branches if each.get("type") != "null"] or branches
    kinds = list(dict.fromkeys(str(each.get("type", "any")) for each in others))
    alike = [each for each in others if each.get("type") == others[0].get("type")]
    merged = dict(alike[0]) | ({"nullable": True} if len(others) < len(branches) else {})
    if alike[1:]:
        merged.pop("enum", None)
        if all(isinstance(each.get("enum"), list) for each in alike):
            values = {json.dumps(value): value for each in alike for value in each["enum"]}
            merged["enum"] = list(values.values())
        fields: dict[str, list[Schema]] = {}
        for each in alike:
            for name, field in _properties(each).items():
                fields.setdefault(name, []).append(field)
        if fields:
            merged["properties"] = {name: _either(each) for name, each in fields.items()}
            merged["required"] = sorted(set.intersection(*(set(_required(each)) for each in alike)))
    return merged | {_OTHER_TYPES: kinds[1:]} if kinds[1:] else merged


def _properties(schema: Schema) -> dict[str, Schema]:
    return schema.get("properties", {})


def _required(schema: Schema) -> list[str]:
    return list(map(str, schema.get("required", ())))
