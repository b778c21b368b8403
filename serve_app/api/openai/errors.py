"""Every failure, in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from serve_app.api.core.errors import EXPECTED, ApiError, as_api_error


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def install_handlers(app: FastAPI) -> None:
    for kind in EXPECTED:
        app.add_exception_handler(kind, _respond)


async def _respond(_request: Request, error: Exception) -> JSONResponse:
    return error_response(error)


def error_response(error: Exception) -> JSONResponse:
    failure = as_api_error(error)
    return JSONResponse(error_body(failure), failure.status, failure.headers)
