"""The text of a file of API keys: one to a line, each with any of its fields after it."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from deployments.router.accounts import Key


def parse_keys(text: str, source: str, unnamed: str) -> dict[str, Key]:
    """By their secrets. A key with no name is called `unnamed` and its line's number. Errors quote none."""
    keys: dict[str, Key] = {}
    by_name: dict[str, tuple[int, Key]] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        try:
            secret, fields = _parse_line(line)
            if secret in keys and not fields and keys[secret] == Key(keys[secret].name):
                continue
            if secret in keys:
                raise ValueError("this key is on an earlier line too")
            fields.setdefault("name", f"{unnamed}-{number}")
            key = keys[secret] = Key(**fields)
            first, namesake = by_name.setdefault(key.name, (number, key))
            if key != namesake:
                raise ValueError(f"keys of one name share their limits, but line {first} gives it others")
        except ValueError as error:
            raise ValueError(f"{source}, line {number}: {error}") from None
    return keys


def _parse_line(line: str) -> tuple[str, dict[str, Any]]:
    secret, *rest = line.split(maxsplit=1)
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("a key must be in ASCII")
    # Or the line would be a key that anyone could guess, or one that has none of the limits that were meant.
    if re.search(rf"(^|[,;:|])({'|'.join(_FIELDS)})=", secret, re.IGNORECASE):
        raise ValueError(
            "a line must start with its key, and have its fields after that, with spaces between"
        )
    text = re.sub(r"(^|\s)#.*", "", "".join(rest))
    fields = {}
    for word in shlex.split(text):
        name, equals, value = word.partition("=")
        if not equals or name not in _FIELDS:
            known = ", ".join(f"{each}=" for each in _FIELDS)
            raise ValueError(f"only {known} may follow a key. Keys and values have no spaces unless quoted")
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = _FIELDS[name](name, value)
    return secret, fields


def _name(field: str, text: str) -> str:
    if not re.fullmatch(r"[\w.@/-]{1,64}", text):
        raise ValueError(f"{field} must be 1 to 64 letters, digits or any of _ . @ / -")
    return text


def _models(field: str, text: str) -> frozenset[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise ValueError(f"{field} must be names with commas between them, and no spaces")
    return frozenset(names)


def _limit(field: str, text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise ValueError(
            f"{field} must be a whole number above 0, in digits alone. Leave it out for no limit"
        )
    return int(text)


def _switch(field: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{field} must be true or false")
    return text.lower() == "true"


_FIELDS: dict[str, Callable[[str, str], Any]] = {
    "name": _name,
    "models": _models,
    "max_requests": _limit,
    "tokens_per_minute": _limit,
    "admin": _switch,
}
