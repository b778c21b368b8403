"""Arguments that each stand between tags. A string has no quotes, so only its schema tells it from JSON."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from gemma_engine.errors import RequestError
from gemma_engine.text.json_schema import TYPE_NAMES, referred
from gemma_engine.text.markup import PARAMETER
from serve_app.api.core.json_schemas import checked
from serve_app.api.core.output_format import GrammarSize, json_rule, literal
from serve_app.api.core.schema import JsonSchema

_AS_PYTHON_WRITES = {"True": True, "False": False, "None": None}  # which is how the template shows them
_NARROWING = ("pattern", "format", "minLength", "maxLength", "allOf", "not")
_MOST_BRANCHES = 256
_UNEXPLORED: JsonSchema = {}  # stands for the branches past those, and allows any value


def tagged_rules(name: str, schema: JsonSchema, strict: bool, param: str) -> dict[str, str]:
    """The rule of that name, and those that it needs. Unless `strict`, what cannot be enforced is ignored."""
    json_rule(schema, strict, param)  # which refuses whatever is no schema
    root = checked(schema, param)
    end = literal(PARAMETER.close)
    definitions: JsonSchema = {key: root[key] for key in ("$defs", "definitions") if key in root}
    rules = {"TEXT": r"/(.|\n)*/", "tagged_text[lazy]": f"TEXT {end}"}
    members = []
    size = GrammarSize(param)
    required = set(root.get("required", ()))
    if strict and (combined := root.keys() & {"$ref", "allOf", "anyOf", "oneOf"}):
        raise RequestError(
            f"{param} cannot be enforced: this model's calls take no {min(combined)} there", param
        )
    for number, (key, own) in enumerate(root["properties"].items()):
        branches = list(_branches(own, root))
        if strict and any(each is _UNEXPLORED for each in branches):
            reason = "it has too many alternatives for this model's calls"
            raise RequestError(f"{param} cannot be enforced at properties.{key}: {reason}", param)
        rule = f"{name}_{number}"
        if texts := [each for each in branches if "string" in _types(each) and _constants(each) is None]:
            if strict and all(each.keys() & _NARROWING for each in texts):
                reason = "this model's calls can limit a string only to a list of values"
                raise RequestError(f"{param} cannot be enforced at properties.{key}: {reason}", param)
            rules[rule] = "tagged_text"
        elif branches:
            choices = (choice for each in branches for choice in _choices(each, definitions, strict, param))
            rules[rule] = f"({' | '.join(map(size.add, choices))}) {end}"
        else:
            continue
        tag = literal(PARAMETER.open + key + PARAMETER.after_key)
        members.append(f"({tag} {rule}){'' if key in required else '?'}")
    if not members and root.get("additionalProperties", True):
        members = [f"({literal(PARAMETER.open)} /[^>\\n]+/ {literal(PARAMETER.after_key)} tagged_text)*"]
    return rules | {name: " ".join(members) or '""'}


class TaggedReader:
    """As the readers of `argument_readers`. An argument is given once it is whole."""

    def __init__(self, schema: JsonSchema) -> None:
        self.depth = 1
        self._schema = schema
        self._held = ""
        self._count = 0

    def read(self, character: str) -> str:
        self._held += character
        opening = ", " if self._count else "{"
        if not PARAMETER.open.startswith(self._held[: len(PARAMETER.open)]):
            self.depth = 0
            return "}" if self._count else "{}"
        if not self._held.endswith(PARAMETER.close):
            return ""
        key, _, rest = self._held.removeprefix(PARAMETER.open).partition(PARAMETER.after_key)
        if not rest.endswith(PARAMETER.close):  # the line break was the key's own
            return ""
        self._held = ""
        self._count += 1
        value = self._value(key, rest.removesuffix(PARAMETER.close))
        return opening + json.dumps({key: value}, ensure_ascii=False)[1:-1]

    def _value(self, key: str, text: str) -> Any:
        branches = list(_branches(self._schema.get("properties", {}).get(key, True), self._schema))
        with suppress(ValueError):
            value = (
                _AS_PYTHON_WRITES[text] if text in _AS_PYTHON_WRITES else from_json(text, allow_inf_nan=False)
            )
            kinds = {TYPE_NAMES.get(type(value), "null")} - {"string"}
            if "integer" in kinds:
                kinds.add("number")
            elif isinstance(value, float) and value.is_integer():
                kinds.add("integer")
            is_listed = any(text in (_constants(each) or ()) for each in branches)
            if not is_listed and any(kinds & _types(each) for each in branches):
                return value
        return text


def _branches(schema: Any, root: JsonSchema) -> Iterator[JsonSchema]:
    """The alternatives for one value, with references followed."""
    pending = [schema]
    for _ in range(_MOST_BRANCHES):  # references may go round in a circle
        if not pending:
            return
        if not isinstance(each := pending.pop(0), dict):
            yield from [{}] if each else []
        elif isinstance(reference := each.get("$ref"), str):
            pending.append(_target(root, reference))
        elif keyword := _union_keyword(each):
            rest = {key: value for key, value in each.items() if key != keyword}
            pending += [
                rest | branch if isinstance(branch, dict) else branch
                for branch in each[keyword][: _MOST_BRANCHES - len(pending)]
            ]
        else:
            yield each
    if pending:
        yield _UNEXPLORED


def _target(root: JsonSchema, reference: str) -> Any:
    try:
        return referred(root, reference)
    except (LookupError, TypeError, ValueError):  # such as an anchor, which only llguidance follows
        return True


def _union_keyword(schema: JsonSchema) -> str | None:
    only_part = "allOf" if len(schema.get("allOf", ())) == 1 else None
    return next((key for key in ("anyOf", "oneOf") if key in schema), only_part)


def _constants(branch: JsonSchema) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else branch.get("enum")


def _types(branch: JsonSchema) -> set[str]:
    if (constants := _constants(branch)) is not None:
        return {TYPE_NAMES.get(type(each), "null") for each in constants}
    kinds = branch.get("type", [*TYPE_NAMES.values(), "null"])
    return {kinds} if isinstance(kinds, str) else set(kinds)


def _choices(branch: JsonSchema, definitions: JsonSchema, strict: bool, param: str) -> Iterator[str]:
    if (constants := _constants(branch)) is None:
        yield json_rule(branch | definitions, strict, param)
        constants = [
            each
            for each in _AS_PYTHON_WRITES.values()
            if TYPE_NAMES.get(type(each), "null") in _types(branch)
        ]
    for each in constants:
        yield literal(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False))
        yield from [literal(str(each))] if isinstance(each, bool | None) else []
