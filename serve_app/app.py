"""The Serve application, which configs name as `serve_app.app:build`."""

# Serve validates `args` by reading the annotation of `build`, so annotations here must not be postponed.

import re
from typing import Any

from ray import serve

from deployments.replica import EngineLoader, Replica, load_engine
from deployments.router.deployment import Router
from deployments.router.pinning import PinnedRouter
from deployments.settings import ModelSettings, Settings
from deployments.sizing import share_cores
from serve_app.api import create_app

_COMMON: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "max_constructor_retry_count": 1,  # what keeps a model from loading will not go away by itself
    "max_ongoing_requests": 1_000_000,  # the router does the queueing, and refuses in OpenAI's shape
    "health_check_period_s": 2,  # how soon a dead replica is noticed and replaced
}


def build(args: Settings) -> serve.Application:
    return assemble(args, load_engine)


def assemble(settings: Settings, load: EngineLoader) -> serve.Application:
    """One router in front of a deployment for each model, whose replicas get their engine from `load`."""
    settings = share_cores(settings)
    router = serve.deployment(Router).options(
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}, **_COMMON
    )
    return router.bind(settings, [_bind_model(model, load) for model in settings.models], create_app)


def _bind_model(model: ModelSettings, load: EngineLoader) -> serve.Application:
    deployment = serve.deployment(Replica, request_router_config={"request_router_class": PinnedRouter})
    return deployment.options(
        name="model-" + re.sub(r"[^\w.-]", "-", model.served_name),
        num_replicas=model.replicas,
        ray_actor_options={"num_cpus": model.threads},
        **_COMMON,
    ).bind(model, load)
