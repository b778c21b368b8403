"""What chat formats and grammars both need to know of JSON Schema."""

from typing import Any
from urllib.parse import unquote

# Of a parsed value. Any other is null.
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", str: "string"}


def referred(root: Any, reference: str) -> Any:
    """The part that a `$ref` such as `#/$defs/node` names. Raises if there is none."""
    part = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        part = part[int(key) if isinstance(part, list) else key]
    return part
