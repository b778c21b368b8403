"""From the bytes of a request to a validated schema."""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gemma_engine.errors import RequestError
from serve_app.api.core.admission import admission_of
from serve_app.api.core.errors import ApiError

MAX_VALUES = 4_000_000
MAX_CONTAINERS = 1 << 18
BYTES_PER_VALUE = 64  # once it is parsed, besides its text
BYTES_PER_CONTAINER = 1000  # as a dictionary, and again as a part of a schema
DOCUMENTED: set[type[BaseModel]] = set()

Body = TypeVar("Body", bound=BaseModel)


class _Shape(NamedTuple):
    values: int
    containers: int  # objects and arrays
    text_bytes: int


def documented(schema: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI's own parsing would let through what `read_body` refuses."""
    DOCUMENTED.add(schema)
    content = {media_type: {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(request: Request, schema: type[Body]) -> Body:
    """Parsing holds the GIL, and `{},` then takes 300 times its length. So the body is measured first."""
    admission = admission_of(request)
    data = admission.body
    admission.body = bytearray()
    shape = await admission.run(lambda: _measure(data), size=5 * len(data))
    if shape.values > MAX_VALUES:
        raise ApiError(413, f"the body has more than the limit of {MAX_VALUES:,} values")
    if shape.containers > MAX_CONTAINERS:
        raise ApiError(413, f"the body has more than the limit of {MAX_CONTAINERS:,} objects and arrays")
    parsed_bytes = shape.text_bytes + BYTES_PER_VALUE * shape.values + BYTES_PER_CONTAINER * shape.containers
    admission.hold(parsed_bytes)
    body = await admission.run(lambda: _parse(data, schema), size=parsed_bytes + 3 * shape.text_bytes)
    admission.release(len(data))
    return body


def validated(fields: dict[str, Any], schema: type[Body]) -> Body:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _first_fault(error) from None


def _measure(data: bytearray) -> _Shape:
    """Of JSON, without parsing it. Commas and brackets inside strings do not count."""
    has_escapes = b"\\" in data  # far quicker to find than a pair of bytes, which holds the GIL meanwhile
    plain = data.replace(b"\\\\", b"").replace(b'\\"', b"") if has_escapes else data
    unescaped = np.frombuffer(plain, np.uint8)
    is_in_string = np.bitwise_xor.accumulate(unescaped == ord('"'))
    outside = unescaped[~is_in_string]
    commas, braces, brackets = (int(np.count_nonzero(outside == mark)) for mark in b",{[")
    # One emoji makes Python keep each character of its string in four bytes.
    is_narrow = data.isascii() and not (has_escapes and b"\\u" in data)
    return _Shape(commas, braces + brackets, len(data) * (1 if is_narrow else 4))


def _parse(data: bytearray, schema: type[Body]) -> Body:
    try:
        # Unlike `json.loads`, this refuses lone surrogates and nesting beyond 200 levels.
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
        _refuse_infinity(value)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    return validated(value, schema)


def _refuse_infinity(value: Any) -> None:
    """Such as 1e999."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not int:
                _refuse_infinity(item)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is too large")


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    steps = [step for step in fault["loc"] if "[" not in str(step)]  # pydantic names a union's members so
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:200]
    return RequestError(f"{param}: {cause or fault['msg']}", param)
