"""The Serve application, which configs name as `serve_app.app:build`."""

# Serve validates `args` by reading the annotation of `build`, so annotations here must not be postponed.

import re
from typing import Any

from ray import serve

from deployments.autoscaling import replica_count
from deployments.replica import EngineLoader, Replica, load_engine
from deployments.router.deployment import Router
from deployments.router.pinning import PinnedRouter
from deployments.settings import ModelSettings, Settings
from deployments.sizing import share_cores, with_resources
from serve_app.api import create_app

_HEAD_NODE = {"node:__internal_head__": 0.001}


def build(args: Settings) -> serve.Application:
    return assemble(args, load_engine)


def assemble(settings: Settings, load: EngineLoader) -> serve.Application:
    """Routers in front of a deployment for each model, whose replicas get their engine from `load`."""
    settings = share_cores(settings)
    common: dict[str, Any] = {
        "logging_config": {"enable_access_log": False},
        "max_ongoing_requests": 1_000_000,  # the router does the queueing, and refuses in OpenAI's shape
        "health_check_period_s": 2,  # how soon a dead replica is noticed and replaced
        "health_check_timeout_s": 10,  # and, times three, a frozen one
        "graceful_shutdown_timeout_s": settings.request_timeout_s,  # so that draining drops nothing
    }
    router = serve.deployment(Router).options(
        num_replicas=settings.routers,
        ray_actor_options={"num_cpus": 0, "resources": _HEAD_NODE},
        max_surge_percent=0 if settings.listen else 100,  # a new router takes over while the old one drains
        **common,
    )
    return router.bind(settings, [_bind_model(model, load, common) for model in settings.models], create_app)


def _bind_model(model: ModelSettings, load: EngineLoader, common: dict[str, Any]) -> serve.Application:
    model, resources = with_resources(model)
    deployment = serve.deployment(Replica, request_router_config={"request_router_class": PinnedRouter})
    return deployment.options(
        name="model-" + re.sub(r"[^\w.-]", "-", model.served_name),
        ray_actor_options=resources,
        max_constructor_retry_count=1,  # what keeps a model from loading will not go away by itself
        **replica_count(model),
        **common,
    ).bind(model, load)
