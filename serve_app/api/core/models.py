"""Which of the served models a request is for."""

from fastapi import Request

from deployments.router.dispatcher import Dispatcher
from serve_app.api.core.errors import ApiError


def find_dispatcher(request: Request, name: str | None) -> Dispatcher:
    dispatchers = request.app.state.fleet.dispatchers
    if name in dispatchers:
        return dispatchers[name]
    if not name and len(dispatchers) == 1:
        return next(iter(dispatchers.values()))
    if not name:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(dispatchers)}", "model")
    message = f"there is no model {name[:200]!r} here; choose among: {', '.join(dispatchers)}"
    raise ApiError(404, message, "model", "model_not_found")
