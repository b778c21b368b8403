"""From the bytes of a request to a validated schema."""

import math
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gemma_engine.errors import RequestError
from serve_app.api.errors import ApiError

MAX_BODY_BYTES = 32 << 20

Schema = TypeVar("Schema", bound=BaseModel)


async def read_body(request: Request, schema: type[Schema]) -> Schema:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    try:
        # Unlike `json.loads`, this refuses lone surrogates and bounds the nesting.
        value = _cleaned(from_json(data, allow_inf_nan=False, cache_strings="keys"))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise _first_fault(error) from None


def _cleaned(value: Any) -> Any:
    """Drop null fields, which mean the same as absent ones, and refuse numbers such as 1e999."""
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [item if type(item) is int else _cleaned(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is too large")
    return value


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])[1:]
    return RequestError(f"{param}: {cause or fault['msg']}", param)
