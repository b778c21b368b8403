"""The OpenAI-compatible HTTP API, over the router's pools. It knows nothing of Ray."""

from fastapi import FastAPI

from deployments.router.fleet import Fleet
from deployments.settings import Settings
from serve_app.api import chat, completions, errors, models, monitoring
from serve_app.api.request_log import RequestLog


def create_app(fleet: Fleet, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="gemma-serve",
        openapi_url=None,  # the routes parse their own bodies, so the generated document would lack them
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.fleet = fleet
    app.add_middleware(RequestLog, adds_header=settings.listen is not None)
    errors.install_handlers(app)
    for family in (chat, completions, models, monitoring):
        app.include_router(family.routes)
    return app
