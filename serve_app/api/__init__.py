"""The HTTP API, over the router's dispatchers. It knows nothing of Ray."""

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema

from deployments.router.fleet import Fleet
from gemma_engine import __version__
from serve_app import playground
from serve_app.api import anthropic, extensions, ollama, openai
from serve_app.api.auth import RequireKey
from serve_app.api.core.body import DOCUMENTED
from serve_app.api.errors import install_handlers
from serve_app.api.intake import Intake
from serve_app.api.keyless import RefuseStrangers
from serve_app.api.keyring import Keyring
from serve_app.api.request_log import RequestLog
from serve_app.api.uploads import Uploads


def create_app(fleet: Fleet) -> FastAPI:
    settings = fleet.roster.settings
    app = FastAPI(
        title="gemma-serve",
        version=__version__,
        docs_url=None,  # these two pages load scripts from outside
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.fleet = fleet
    install_handlers(app)
    for package in (openai, anthropic, ollama, extensions, playground):
        app.include_router(package.routes)
    _, bodies = models_json_schema(
        [(body, "validation") for body in DOCUMENTED], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])

    # The last added is the first to see a request.
    app.add_middleware(Intake, fleet, settings)
    keyring = Keyring(settings, fleet.note_keys)
    if keyring.is_locked:
        app.add_middleware(RequireKey, keyring, open_paths={"/health", *playground.PATHS})
    else:
        app.add_middleware(RefuseStrangers, settings, open_paths={"/health"})
    app.add_middleware(RequestLog, fleet.key_meter, adds_header=settings.listen is not None)
    app.add_middleware(Uploads)
    if settings.cors_origins:
        app.add_middleware(CORSMiddleware, settings.cors_origins, allow_methods=["*"], allow_headers=["*"])
    return app
