"""Every failure, in Ollama's shape."""

from typing import Any

from serve_app.api.core.errors import ApiError


def error_body(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}
