"""The OpenAI-compatible HTTP API, over the router's pools. It knows nothing of Ray."""

from collections.abc import Mapping

from fastapi import FastAPI

from deployments.router.pool import ModelPool
from serve_app.api import chat, completions, errors, models


def create_app(pools: Mapping[str, ModelPool]) -> FastAPI:
    app = FastAPI(
        title="gemma-serve",
        openapi_url=None,  # the routes parse their own bodies, so the generated document would lack them
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.pools = pools
    errors.install_handlers(app)
    for family in (chat, completions, models):
        app.include_router(family.routes)
    return app
