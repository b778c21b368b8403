"""Every failure, in OpenAI's shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.router.errors import CrashLoopError, DeadlineError, QueueFullError, RouterError
from gemma_engine.errors import RequestError


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case QueueFullError():
            return ApiError(429, str(error), code=error.code, headers={"retry-after": "1"})
        case CrashLoopError():  # OpenAI's clients retry every 5xx
            return ApiError(422, str(error), code=error.code)
        case RouterError():
            return ApiError(504 if isinstance(error, DeadlineError) else 503, str(error), code=error.code)
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers or {})
        case ClientDisconnect():
            return ApiError(400, "the connection closed before the whole body had arrived")
    return ApiError(500, "the server failed; its log has the cause")


EXPECTED = (ApiError, RequestError, RouterError, HTTPException, ClientDisconnect)


def install_handlers(app: FastAPI) -> None:
    for kind in EXPECTED:
        app.add_exception_handler(kind, _respond)


async def _respond(_request: Request, error: Exception) -> JSONResponse:
    return error_response(error)


def error_response(error: Exception) -> JSONResponse:
    failure = as_api_error(error)
    return JSONResponse(failure.body, failure.status, failure.headers)
