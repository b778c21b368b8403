"""A JSON schema as a grammar for arguments with bare, sorted keys, and strings between two special tokens.

llguidance compiles schemas only for JSON, so it is given just the numbers, which are written alike.
"""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any
from urllib.parse import unquote

import llguidance

from gemma_engine.errors import RequestError
from gemma_engine.text.json_schema import referred
from serve_app.api.core.output_format import compiled, enforcing, literal
from serve_app.api.core.schema import JsonSchema

MAX_RULES = 1 << 14
# Each branch of a union is merged with all that stands beside it, which can square a schema's size.
MOST_GROWTH = 64  # times that size, which is also how deep a schema may be
SMALL_SCHEMA = 4096  # characters; a smaller one may grow as much as one of this size

_TYPES = ("object", "array", "string", "number", "boolean", "null")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNENFORCED = frozenset({
    "not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems",
    "unevaluatedProperties",
})  # fmt: skip
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ANY = r"(.|\n)"

Path = tuple[str, ...]


def bare_rules(name: str, schema: JsonSchema, quote: str, strict: bool, param: str) -> dict[str, str]:
    """The rule of that name, and those that it needs. Unless `strict`, what cannot be enforced is ignored."""

    def write(schema: JsonSchema) -> dict[str, str]:
        writer = _RuleWriter(name, schema, quote, strict, param)
        try:
            rules = writer.write()
        except (LookupError, TypeError, AttributeError, ValueError) as error:  # any keyword may hold anything
            if isinstance(error, RequestError):
                raise
            raise writer.refusal("it is not a valid JSON schema") from error
        compiled(name, param, rules=rules)
        return rules

    return enforcing(write, schema, strict, param)


class _RuleWriter:
    def __init__(self, name: str, root: JsonSchema, quote: str, strict: bool, param: str) -> None:
        self._name = name
        self._root = root
        self._quote = quote
        self._strict = strict
        self._param = param
        self._rules: dict[str, str] = {}
        self._named: dict[str, str] = {}  # a rule for each distinct schema, which also ends recursion
        self._unwritten: list[tuple[str, Any, Path]] = []
        self._path: Path = ()
        self._characters_left = MOST_GROWTH * max(len(json.dumps(root)), SMALL_SCHEMA)

    def write(self) -> dict[str, str]:
        self._rules[self._name] = self._rule_for(self._root)
        while self._unwritten:
            rule, schema, self._path = self._unwritten.pop()
            self._rules[rule] = " | ".join(self._choices({} if schema is True else schema))
            if self._rules[rule] in ("", rule):
                raise self.refusal("no value fits it")
        return self._rules

    def refusal(self, reason: str) -> RequestError:
        place = f" at {'.'.join(self._path)}" if self._path else ""
        return RequestError(f"{self._param} cannot be enforced{place}: {reason}", self._param)

    def _rule_for(self, schema: Any, *path: str) -> str:
        key = self._spelt(schema)
        if key not in self._named:
            self._named[key] = self._add("")
            self._unwritten.append((self._named[key], schema, self._path + path))
        return self._named[key]

    def _spelt(self, schema: Any) -> str:
        text = json.dumps(schema)
        self._characters_left -= len(text)
        if self._characters_left < 0:
            raise self.refusal("it has too many combinations")
        return text

    def _add(self, expression: str, is_terminal: bool = False) -> str:
        if len(self._rules) == MAX_RULES:
            raise self.refusal("it has too many combinations")
        name = f"{self._name}_{len(self._rules)}"
        self._rules[name := name.upper() if is_terminal else name] = expression
        return name

    def _give_up_on(self, what: str) -> None:
        if self._strict:
            raise self.refusal(f"{what} is not supported in this model's calls")

    def _choices(self, schema: JsonSchema) -> Iterator[str]:
        for unenforced in sorted(schema.keys() & _UNENFORCED):
            self._give_up_on(unenforced)
        if keyword := next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None):
            yield from self._combined(schema, keyword)
        elif "const" in schema or "enum" in schema:
            yield from map(self._constant, [schema["const"]] if "const" in schema else schema["enum"])
        else:
            kinds = schema.get("type", _TYPES)
            yield from (
                self._of_type(kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds)
            )

    def _combined(self, schema: JsonSchema, keyword: str) -> Iterator[str]:
        rest = {key: value for key, value in schema.items() if key not in (keyword, "$defs", "definitions")}
        if keyword == "$ref":
            yield self._rule_for(self._merged(rest, self._referred(schema["$ref"])))
        elif keyword == "allOf":
            yield self._rule_for(self._merged_all([rest, *schema["allOf"]]))
        else:
            if keyword == "oneOf":
                self._give_up_on("oneOf (unlike anyOf)")
            for index, branch in enumerate(schema[keyword]):
                yield self._rule_for(self._merged(rest, branch), keyword, str(index))

    def _referred(self, reference: str) -> Any:
        if unquote(reference.partition("/")[0]) != "#":
            raise self.refusal(f"the reference {reference!r} is not within the schema")
        return referred(self._root, reference)

    def _merged_all(self, parts: list[Any]) -> JsonSchema:
        """By halves, so that no part is copied once for each that follows it."""
        if len(parts) <= 3:
            return reduce(self._merged, parts, {})
        half = len(parts) // 2
        return self._merged(self._merged_all(parts[:half]), self._merged_all(parts[half:]))

    def _merged(self, first: JsonSchema, second: Any) -> JsonSchema:
        """What fits both, as far as their keywords do not clash."""
        second = {} if second is True else second
        if "$ref" in first and "$ref" in second:
            second = self._merged(
                self._referred(second["$ref"]), {k: v for k, v in second.items() if k != "$ref"}
            )
        merged = first | second
        for key in first.keys() & second.keys() - {"title", "description", "default"}:
            if key == "required":
                merged[key] = sorted({*first[key], *second[key]})
            elif key == "properties":
                shared = first[key].keys() & second[key].keys()
                both = {name: {"allOf": [first[key][name], second[key][name]]} for name in sorted(shared)}
                merged[key] = first[key] | second[key] | both
            elif first[key] != second[key]:
                self._give_up_on(f"combining two values of {key}")
        return merged

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (
                f"{self._key(key)} {self._constant(value[key])}" for key in sorted(value, key=str.lower)
            )
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, str):
            return f"{self._quote} {literal(value) if value else ''} {self._quote}"
        return literal(json.dumps(value, allow_nan=False))

    def _key(self, key: str) -> str:
        """It is quoted only where a reader could not tell its ends."""
        is_plain = key and ":" not in key and not key.startswith("}")
        return literal(f"{key}:") if is_plain else f'{self._constant(key)} ":"'

    def _of_type(self, kind: str, schema: JsonSchema) -> str:
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return f"{self._quote} {self._string(schema)} {self._quote}"
            case "number" | "integer":
                bounds = {key: schema[key] for key in _NUMBER_KEYWORDS if key in schema}
                return self._add(f"%json {json.dumps(bounds | {'type': kind})}")
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
        raise self.refusal(f"there is no type {kind!r}")

    def _object(self, schema: JsonSchema) -> str:
        required = set(schema.get("required", ()))
        other = schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, other) | schema.get("properties", {})
        # From the last member back: `first` is all that may come if nothing has yet, and `rest` if it has.
        first = []
        rest = ""
        if other is not False:
            taken = (
                f" & ~({' | '.join(literal(f'{key}:') for key in sorted(properties))})" if properties else ""
            )
            key = self._add(r"/[^:,{}\[\]\s][^:,{}\[\]\n]*:/" + taken, is_terminal=True)
            member = f"{key} {self._rule_for(other, 'additionalProperties')}"
            rest = self._add(f'("," {member})*')
            first = [f"{member} {rest}"]
        for key in sorted(properties, key=lambda key: (key.lower(), key), reverse=True):
            if properties[key] is False and key not in required:
                continue
            member = f"{self._key(key)} {self._rule_for(properties[key], 'properties', key)}"
            if key in required:
                first.clear()
            first.append(f"{member} {rest}")
            rest = self._add(f'("," {member}){"" if key in required else "?"} {rest}')
        members = f"({' | '.join(reversed(first))}){'' if required else '?'}" if first else ""
        return f'"{{" {members} "}}"'

    def _array(self, schema: JsonSchema) -> str:
        fewest = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        other = schema.get("items", True)
        leading = schema.get("prefixItems", [])[:most]
        items = [self._rule_for(each, "prefixItems", str(index)) for index, each in enumerate(leading)]
        rest = ""
        if other is not False and (most is None or most > len(items)):
            item = self._rule_for(other, "items")
            items = items or [item]
            left = "" if most is None else most - len(items)
            rest = f'("," {item}){{{max(0, fewest - len(items))},{left}}}' if left != 0 else ""
        for index, item in reversed(list(enumerate(items))):
            comma = '","' if index else ""
            rest = self._add(f"({comma} {item} {rest}){'' if index < fewest else '?'}")
        return f'"[" {rest} "]"'

    def _string(self, schema: JsonSchema) -> str:
        patterns = [f"{_ANY}{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"]
        if "maxLength" in schema and not isinstance(schema["maxLength"], int):
            raise self.refusal("maxLength is not a whole number")
        if pattern := schema.get("pattern"):  # which, unless it is anchored, may match anywhere
            is_tied = pattern.endswith("$") and not pattern.endswith("\\$")
            before, after = (
                "" if anchored else f"{_ANY}*" for anchored in (pattern.startswith("^"), is_tied)
            )
            unanchored = (pattern[:-1] if is_tied else pattern).removeprefix("^")
            inner = llguidance.regex_to_lark(unanchored, "dw")
            patterns.append(f"{before}({inner}){after}")
        if (form := schema.get("format")) in _FORMATS:
            patterns.append(_FORMATS[form])
        elif form:
            self._give_up_on(f"the format {form!r}")
        return self._add(" & ".join(f"/{each}/" for each in patterns), is_terminal=True)
