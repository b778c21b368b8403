"""The supervisor's orders as Serve applications, one for each generation. These calls block.

As deployments of one application, models could not come and go without a new build of the whole.
"""

from collections.abc import Iterator
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview

from deployments.lineup import plain_name
from deployments.ray_adapter import internals
from deployments.ray_adapter.failures import explain
from deployments.ray_adapter.pinning import PinnedRouter
from deployments.ray_adapter.replica_deployment import EngineLoader, Replica
from deployments.ray_adapter.scaling import replica_count
from deployments.settings import ModelSettings, Settings
from deployments.supervisor.room import Node
from deployments.supervisor.supervisor import Cluster, Order, State
from gemma_engine.errors import ModelError
from gemma_engine.system.memory import available_memory

_FAILED = (ApplicationStatus.DEPLOY_FAILED, ApplicationStatus.UNHEALTHY)
_REFUSED = "refused"  # in place of a generation's id


def common_options(settings: Settings) -> dict[str, Any]:
    return {
        "logging_config": {"enable_access_log": False},
        "max_ongoing_requests": 1_000_000,  # the router does the queueing, and refuses in OpenAI's shape
        "health_check_period_s": 2,  # how soon a dead replica is noticed and replaced
        "health_check_timeout_s": 10,  # and, times three, a frozen one
        "graceful_shutdown_timeout_s": settings.request_timeout_s,  # so that draining drops nothing
    }


def application_name(owner: str, generation_id: str) -> str:
    return f"{owner}-{generation_id}"


def deployment_name(model: ModelSettings) -> str:
    return f"model-{plain_name(model)}"


class Refusal:
    """It fails to start, so that `serve status` shows why the latest settings are not in use."""

    def __init__(self, reason: str) -> None:
        raise ModelError(reason)


class ModelApplications:
    def __init__(self, owner: str, load: EngineLoader) -> None:
        """`owner` is the application that has the supervisor."""
        self._owner = owner
        self._load = load
        self._list_key = f"{owner}/applications"
        self._applied: dict[str, object] = {}  # by the generation's id

    def take_over(self) -> bool:
        """From an earlier supervisor. False if its applications have gone, as after `serve shutdown`."""
        running = serve.status().applications
        ids = internals.recall(self._list_key) or []
        self._applied = {id: None for id in ids if self._name(id) in running}
        return bool(self._applied)

    def observe(self, asks_for_failures: bool) -> Cluster:
        totals = (node["Resources"] for node in ray.nodes() if node["Alive"])
        nodes = nodes_now = [Node(total.get("CPU", 0), total.get("memory", 0)) for total in totals]
        if len(nodes) == 1:  # then it is this one, where caches may have grown, and other programs run
            reserved = nodes[0].memory - ray.available_resources().get("memory", 0)
            nodes_now = [nodes[0]._replace(memory=min(nodes[0].memory, reserved + available_memory()))]
        failures = dict(self._failures()) if asks_for_failures else {}
        return Cluster(nodes, nodes_now, internals.is_under_kuberay(), failures)

    def carry_out(self, state: State) -> None:
        wanted: dict[str, object] = {
            id: (order, state.table.settings.request_timeout_s) for id, order in state.orders.items()
        }
        wanted |= {_REFUSED: state.latest_id} if state.refusal else {}
        self.delete(*self._applied.keys() - wanted.keys())
        if wanted.keys() != self._applied.keys():
            # Not in the state, which forgets an application before it is deleted.
            internals.remember(self._list_key, list(wanted))
        for id, spec in wanted.items():
            if spec != self._applied.get(id):
                application = self._refusal(state) if id == _REFUSED else self._bind(state.orders[id], state)
                internals.deploy(application, self._name(id))
                self._applied[id] = spec

    def delete(self, *ids: str) -> None:
        for id in ids:
            serve.delete(self._name(id), _blocking=False)
            internals.forget(self._name(id))
            del self._applied[id]

    def delete_all(self) -> None:
        self.delete(*self._applied)
        internals.forget(self._list_key)

    def _name(self, generation_id: str) -> str:
        return application_name(self._owner, generation_id)

    def _failures(self) -> Iterator[tuple[str, str]]:
        applications = serve.status().applications
        for id in self._applied:
            if (application := applications.get(self._name(id))) and (failure := _failure(application)):
                yield id, failure

    def _refusal(self, state: State) -> serve.Application:
        options = {"num_cpus": 0, "resources": internals.ON_HEAD_NODE}
        refusal = serve.deployment(Refusal).options(ray_actor_options=options, max_constructor_retry_count=1)
        return refusal.bind(state.refusal)

    def _bind(self, order: Order, state: State) -> serve.Application:
        generation = order.generation
        # Serve gives every replica the arguments of the first, and the adapters may have changed since.
        internals.remember(self._name(generation.id), generation.adapters)
        deployment = serve.deployment(Replica, request_router_config={"request_router_class": PinnedRouter})
        deployment = deployment.options(
            name=deployment_name(generation.model),
            ray_actor_options={"num_cpus": generation.cpus, "memory": generation.memory or None},
            **generation.model.model_dump(include={"max_replicas_per_node"}, exclude_none=True),
            graceful_shutdown_wait_loop_s=0.1,  # another model may be waiting for its memory
            **replica_count(generation.model, order.replicas),
            **common_options(state.table.settings),
        )
        return internals.with_version(deployment, generation.id).bind(generation.model, self._load)


def _failure(application: ApplicationStatusOverview) -> str | None:
    """Once Serve has tried a few times, and no replica runs."""
    for deployment in application.deployments.values():
        has_given_up = application.status in _FAILED and internals.has_failed_to_start(deployment.message)
        if has_given_up and not deployment.replica_states.get("RUNNING"):  # type: ignore[call-overload]
            return explain(deployment.message)
    return None
