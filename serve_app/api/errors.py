"""A failure is answered in the shape of the protocol that was asked."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.types import Scope

from serve_app.api import anthropic, ollama
from serve_app.api.anthropic import errors as anthropic_errors
from serve_app.api.core.errors import EXPECTED, as_api_error
from serve_app.api.ollama import errors as ollama_errors
from serve_app.api.openai import errors as openai_errors

_SHAPES = {anthropic.PATH: anthropic_errors.error_body, f"{ollama.PATH}/": ollama_errors.error_body}


def install_handlers(app: FastAPI) -> None:
    for kind in EXPECTED:
        app.add_exception_handler(kind, _respond)


def error_response(error: Exception, scope: Scope) -> JSONResponse:
    failure = as_api_error(error)
    if scope["method"] == "POST":
        scope["state"]["record"].refuse(failure.reason)
    shapes = (shape for path, shape in _SHAPES.items() if route_of(scope).startswith(path))
    error_body = next(shapes, openai_errors.error_body)
    return JSONResponse(error_body(failure), failure.status, failure.headers)


def route_of(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


async def _respond(request: Request, error: Exception) -> JSONResponse:
    return error_response(error, request.scope)
