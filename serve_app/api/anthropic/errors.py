"""Every failure, in Anthropic's shape."""

from typing import Any

from gemma_engine.errors import ContextError
from serve_app.api.core.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_IMAGE_FAULTS = ("invalid_image", "image_too_large", "images_unsupported")


def error_body(error: ApiError) -> dict[str, Any]:
    message = error.message
    if isinstance(cause := error.cause, ContextError):  # on these words, Claude Code shortens its history
        message = f"prompt is too long: {cause.tokens} tokens > {cause.most} maximum"
    elif error.code in _IMAGE_FAULTS:  # and on these it drops the image, and tries again
        message = f"Could not process image: {message}"
    return {
        "type": "error",
        "error": {"type": _TYPES.get(error.status, "invalid_request_error"), "message": message},
    }
