"""A failure is answered in the shape of the protocol that was asked."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.types import Scope

from serve_app.api import anthropic
from serve_app.api.anthropic import errors as anthropic_errors
from serve_app.api.core.errors import EXPECTED, as_api_error
from serve_app.api.openai import errors as openai_errors


def install_handlers(app: FastAPI) -> None:
    for kind in EXPECTED:
        app.add_exception_handler(kind, _respond)


def error_response(error: Exception, scope: Scope) -> JSONResponse:
    failure = as_api_error(error)
    if scope["method"] == "POST":
        scope["state"]["record"].refuse(failure.reason)
    error_body = (
        anthropic_errors.error_body
        if route_of(scope).startswith(anthropic.PATH)
        else openai_errors.error_body
    )
    return JSONResponse(error_body(failure), failure.status, failure.headers)


def route_of(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


async def _respond(request: Request, error: Exception) -> JSONResponse:
    return error_response(error, request.scope)
