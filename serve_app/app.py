"""The Serve application, which configs name as `serve_app.app:build`."""

# Serve validates `args` by reading the annotation of `build`, so annotations here must not be postponed.

from deployments.ray_adapter.application import Application, assemble
from deployments.settings import Settings
from serve_app.api import create_app


def build(args: Settings) -> Application:
    return assemble(args, create_app)
