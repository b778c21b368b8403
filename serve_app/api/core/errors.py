"""Every failure as a status and a message, for a protocol to put in its own shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
    cause: RequestError | None = None


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param, error.code, cause=error)
        case QueueFullError():
            return ApiError(429, str(error), code=error.code, headers={"retry-after": "1"})
        case CrashLoopError():  # clients retry every 5xx
            return ApiError(422, str(error), code=error.code)
        case RouterError():
            return ApiError(504 if isinstance(error, DeadlineError) else 503, str(error), code=error.code)
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers or {})
        case ClientDisconnect():
            return ApiError(400, "the connection closed before the whole body had arrived")
    return ApiError(500, "the server failed; its log has the cause")


EXPECTED = (ApiError, RequestError, RouterError, HTTPException, ClientDisconnect)
