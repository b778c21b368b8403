"""Every use of what Ray does not promise to keep, but for the variables in `environment`.

These are why Ray is pinned to one release. tests/deployments/ray_adapter/test_internals.py names any that
another release has moved.
"""

import asyncio
import inspect
import os
import pickle
import sys
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray._common.usage.usage_constants import KUBERAY_ENV
from ray._private import services
from ray._private.grpc_utils import init_grpc_channel
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc
from ray.experimental import internal_kv
from ray.serve import Application, Deployment
from ray.serve._private import replica as serve_replica
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentBroadcastResponse, DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter
from starlette.types import Send

OBJECT_STORE_BYTES = 256 << 20  # holds next to nothing; Ray's default is 30% of the machine
PRESTARTED_WORKERS = 4  # for Serve's controller, the supervisor, the router and a replica
ON_HEAD_NODE = {"node:__internal_head__": 0.001}  # as an actor's resources
_NAMESPACE = "gemma-serve"


class _NodeWithoutApiServer(Node):
    def start_api_server(self, **_: Any) -> None:
        """Skipped: with the dashboard off, this process would still be started, to gather usage data."""


class Head:
    """The processes that `ray.init` would start, less the dashboard, the autoscaler and the log monitor."""

    def __init__(self, folder: Path, memory: int) -> None:
        params = RayParams(
            num_cpus=1 << 16,  # the caller has shared out the cores, and may overlap models on them
            num_gpus=0,
            memory=memory,
            resources={"TPU": 0},
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=str(folder),
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            dashboard_agent_listen_port=0,
        )
        _prestart_workers()
        self._node = _NodeWithoutApiServer(params, head=True, shutdown_at_exit=False, spawn_reaper=False)
        self.address: str = self._node.gcs_address

    def stopped_processes(self) -> list[str]:
        return [name for name, _ in self._node.dead_processes()]


def _prestart_workers() -> None:
    """Serve's processes start in turn, but can do their imports at once. Ray would start one a CPU."""
    flags = [  # of two with one name, the last counts
        f"--num_prestart_python_workers={PRESTARTED_WORKERS}",
        f"--maximum_startup_concurrency={max(PRESTARTED_WORKERS, os.cpu_count() or 1)}",
    ]
    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        own = flags if process_type == "raylet" else []
        return start_process([*command, *own], process_type, *arguments, **options)

    services.start_ray_process = start


def keep_import_path() -> None:
    """Call in a worker before its first task, at which Ray would put the driver's folder first on the path.

    A checkout there, or any `numpy.py`, would then be imported in place of what is installed.
    """
    take_job_config = ray._raylet.maybe_initialize_job_config  # type: ignore[attr-defined]

    def take_all_but_paths() -> None:
        path = list(sys.path)
        take_job_config()
        sys.path[:] = path

    ray._raylet.maybe_initialize_job_config = take_all_but_paths  # type: ignore[attr-defined]


def has_failed_to_start(deployment_message: str) -> bool:
    """Only this message tells of a first failure: the status stays UPDATING while Serve tries again."""
    return "failed to start" in deployment_message.lower()


class _ConfigWithOwnVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def with_version(deployment: Deployment, version: str) -> Deployment:
    """Serve then restarts its replicas only for another `version`. Set its other options first.

    Serve's own version is a hash of all of a config's `args`, or else random, so any change restarts all.
    """
    fields: dict[str, Any] = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = _ConfigWithOwnVersion.model_construct(**fields)
    return deployment


def deploy(application: Application, name: str) -> None:
    """With no route. `serve.run_many` would wait for every node's proxy, even one that is cut off."""
    runtime_env = ray.get_runtime_context().runtime_env
    client: Any = _get_global_client()  # of the supervisor's process, where nothing else deploys
    client.wait_for_proxies_serving = lambda **_: None
    client.deploy_applications(
        [build_app(application, name=name, default_runtime_env=runtime_env)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )


def remember(key: str, value: object) -> None:
    """In Ray's control store, which outlives our processes."""
    internal_kv._internal_kv_put(key, pickle.dumps(value), namespace=_NAMESPACE)


def recall(key: str) -> Any:
    data = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return data and pickle.loads(data)


def forget(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def prestart_worker() -> None:
    """Beside this one, unless one is idle. It does its imports, and waits to become the next actor."""
    raylet = psutil.Process().parent()
    with suppress(psutil.Error):
        if raylet and any(worker.name() == "ray::IDLE" for worker in raylet.children()):
            return
    context = ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    request = node_manager_pb2.PrestartWorkersRequest(  # type: ignore[attr-defined]
        job_id=bytes.fromhex(context.get_job_id()), num_workers=1, keep_alive_duration_secs=1 << 25
    )
    with init_grpc_channel(build_address(node["NodeManagerAddress"], node["NodeManagerPort"])) as channel:
        node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=5)


def is_under_kuberay() -> bool:
    return KUBERAY_ENV in os.environ


def new_handle(deployment: str, application: str) -> DeploymentHandle:
    """Serve would give the same one again, even after its shutdown, and keep it for ever."""
    return DeploymentHandle(deployment, application)


def listen_on_node_address() -> None:
    """Call from a deployment's constructor. Serve would bind its gRPC server to every interface."""

    def add_port(server: Any, address: str) -> int:
        return add_port_to_grpc_server(server, build_address(ray.util.get_node_ip_address(), 0))

    serve_replica.add_port_to_grpc_server = add_port


def when_messages_are_taken(send: Send, callback: Callable[[], None]) -> bool:
    """Call back, on this loop, each time that Serve passes on what has been given to its `send`.

    False if that has no queue, as with Serve's direct ingress.
    """
    queue = inspect.getclosurevars(send).nonlocals.get("result_queue") if inspect.isfunction(send) else None
    if queue is None:
        return False
    take = queue.get_messages_nowait
    loop = asyncio.get_running_loop()

    def take_and_tell() -> list[Any]:
        if messages := take():
            loop.call_soon_threadsafe(callback)
        return messages

    queue.get_messages_nowait = take_and_tell
    return True


def route_on_this_loop(handle: DeploymentHandle) -> None:
    """Call before the handle's first use. Its router would otherwise run on a thread of its own."""
    handle._init(_run_router_in_separate_loop=False)


def method(handle: DeploymentHandle, name: str, *, stream: bool = False) -> DeploymentHandle:
    """Over gRPC, which costs far less than an object reference for each message.

    A reference is not safe either. If a call is given up, and its answer then comes and is large, a check in
    Ray's core fails and ends the caller's process.
    """
    return handle.options(method_name=name, stream=stream, _by_reference=False)


async def each_answer(broadcast: DeploymentBroadcastResponse) -> list[Awaitable[Any]]:
    """Serve gives them only all together, so one frozen replica would cost those of the others."""
    return [result.get_async() for result in await broadcast._fetch_replica_results_async()]


def deployment_of(router: RequestRouter) -> Hashable:
    """Equal to the `deployment_id` of the handle that it routes for."""
    return router._deployment_id


def back_off(request: PendingRequest) -> None:
    """Have Serve wait before it routes this call again, or an absent replica would mean a busy loop."""
    request.routing_context.should_backoff = True
