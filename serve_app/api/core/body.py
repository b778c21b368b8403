"""From the bytes of a request to a validated schema."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gemma_engine.errors import RequestError
from serve_app.api.core.errors import ApiError

MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 4_000_000
INLINE_BYTES = 1 << 14  # parsed faster than a thread could be handed the work
DOCUMENTED: set[type[BaseModel]] = set()

Body = TypeVar("Body", bound=BaseModel)
T = TypeVar("T")


def documented(schema: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI's own parsing would let through what `read_body` refuses."""
    DOCUMENTED.add(schema)
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(request: Request, schema: type[Body]) -> Body:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return await off_loop(lambda: _parse(data, schema), len(data) > INLINE_BYTES)


async def off_loop(work: Callable[[], T], is_long: bool = True) -> T:
    """Do long work on a thread, so that other clients' streams keep flowing."""
    return await asyncio.to_thread(work) if is_long else work()


def _parse(data: bytearray, schema: type[Body]) -> Body:
    # Parsing holds the GIL, and `[],` takes twenty times its length in memory.
    if len(data) > MAX_VALUES and data.count(b",") > MAX_VALUES:
        raise ApiError(413, f"the body has more than the limit of {MAX_VALUES:,} values, counted by commas")
    try:
        # Unlike `json.loads`, this refuses lone surrogates and nesting beyond 200 levels.
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
        _refuse_infinity(value)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise _first_fault(error) from None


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
