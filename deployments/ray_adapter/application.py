"""Settings as a Serve application: routers in front of a deployment for each model."""

import re
from typing import Any

from ray import serve

from deployments.ray_adapter import internals
from deployments.ray_adapter.pinning import PinnedRouter
from deployments.ray_adapter.replica_deployment import EngineLoader, Replica, load_engine
from deployments.ray_adapter.router_deployment import AppFactory, Router
from deployments.ray_adapter.scaling import replica_count
from deployments.revisions import with_revisions
from deployments.settings import ModelSettings, Settings
from deployments.sizing import share_cores, with_resources

Application = serve.Application


def assemble(settings: Settings, create_app: AppFactory, load: EngineLoader = load_engine) -> Application:
    """The routers serve what `create_app` makes, and the replicas get their engine from `load`."""
    settings = share_cores(settings)
    common: dict[str, Any] = {
        "logging_config": {"enable_access_log": False},
        "max_ongoing_requests": 1_000_000,  # the router does the queueing, and refuses in OpenAI's shape
        "health_check_period_s": 2,  # how soon a dead replica is noticed and replaced
        "health_check_timeout_s": 10,  # and, times three, a frozen one
        "graceful_shutdown_timeout_s": settings.request_timeout_s,  # so that draining drops nothing
    }
    router = serve.deployment(Router).options(num_replicas=settings.routers, **_placement(settings), **common)
    return router.bind(settings, [_bind_model(model, load, common) for model in settings.models], create_app)


def _placement(settings: Settings) -> dict[str, Any]:
    """Of the routers. On a redeploy, one must take new requests while another drains."""
    if settings.spread_routers:
        surge = 100 if settings.routers == 1 else 0  # several take turns, since no node may be free for more
        return {"ray_actor_options": {"num_cpus": 0}, "max_replicas_per_node": 1, "max_surge_percent": surge}
    return {
        "ray_actor_options": {"num_cpus": 0, "resources": internals.ON_HEAD_NODE},
        "max_surge_percent": 0 if settings.listen else 100,
    }


def _bind_model(model: ModelSettings, load: EngineLoader, common: dict[str, Any]) -> Application:
    model, resources = with_resources(model)
    model = with_revisions(model)
    deployment = serve.deployment(Replica, request_router_config={"request_router_class": PinnedRouter})
    return deployment.options(
        name="model-" + re.sub(r"[^\w.-]", "-", model.served_name),
        ray_actor_options=resources,
        **replica_count(model),
        **common,
    ).bind(model, load)
