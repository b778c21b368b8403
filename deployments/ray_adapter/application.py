"""Settings as a Serve application: routers, and a supervisor that runs an application for each model."""

from typing import Any

from ray import serve

from deployments.lineup import digest, line_up
from deployments.ray_adapter import internals
from deployments.ray_adapter.model_applications import common_options
from deployments.ray_adapter.replica_deployment import EngineLoader, load_engine
from deployments.ray_adapter.router_deployment import AppFactory, Router
from deployments.ray_adapter.supervisor_deployment import SupervisorDeployment
from deployments.settings import Settings

Application = serve.Application

SUPERVISOR = "Supervisor"
_ON_HEAD = {"num_cpus": 0, "resources": internals.ON_HEAD_NODE}


def assemble(settings: Settings, create_app: AppFactory, load: EngineLoader = load_engine) -> Application:
    """The routers serve what `create_app` makes, and the replicas get their engine from `load`.

    Deploying other settings only reconfigures the supervisor, unless they are fixed for routers.
    """
    supervisor = serve.deployment(SupervisorDeployment).options(
        name=SUPERVISOR,
        user_config=line_up(settings).model_dump(mode="json"),
        ray_actor_options=_ON_HEAD,
        **common_options(settings),
    )
    router = serve.deployment(Router).options(
        num_replicas=settings.routers, **_placement(settings), **common_options(settings)
    )
    supervisor = internals.with_version(supervisor, digest())
    router = internals.with_version(router, digest(settings.fixed_for_routers))
    return router.bind(settings, supervisor.bind(load), create_app)


def _placement(settings: Settings) -> dict[str, Any]:
    """Of the routers. When they are replaced, one must take new requests while another drains."""
    if settings.spread_routers:
        surge = 100 if settings.routers == 1 else 0  # several take turns, since no node may be free for more
        return {"ray_actor_options": {"num_cpus": 0}, "max_replicas_per_node": 1, "max_surge_percent": surge}
    return {"ray_actor_options": _ON_HEAD, "max_surge_percent": 0 if settings.listen else 100}
