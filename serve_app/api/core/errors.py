"""Every failure as a status and a message, for a protocol to put in its own shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.router.errors import (
    BusyError,
    CancelledByOperatorError,
    CrashLoopError,
    DeadlineError,
    RouterError,
    TooLargeError,
)
from gemma_engine.errors import RequestError


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    cause: RequestError | None = None

    @property
    def reason(self) -> str:
        """In metrics and in the log."""
        return self.code or f"status_{self.status}"


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param, error.code, cause=error)
        case BusyError():
            return ApiError(
                429, str(error), code=error.code, headers={"retry-after": str(error.retry_after_s)}
            )
        case TooLargeError():
            return ApiError(413, str(error), code=error.code)
        case CrashLoopError():  # clients retry every 5xx
            return ApiError(422, str(error), code=error.code)
        case CancelledByOperatorError():  # and a 408 or 409 too
            return ApiError(410, str(error), code=error.code)
        case RouterError():
            return ApiError(504 if isinstance(error, DeadlineError) else 503, str(error), code=error.code)
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers or {})
        case ClientDisconnect():  # with nginx's status for it
            return ApiError(499, "the client closed its connection", code="client_left")
    return ApiError(500, "the server failed; its log has the cause")


EXPECTED = (ApiError, RequestError, RouterError, HTTPException, ClientDisconnect)
