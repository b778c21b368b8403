"""What the adapter needs of Ray beyond its public API. If one of these fails, a release of Ray has moved it.

Nothing here starts Ray or imports `internals`, which would fail with less to say.
"""

import inspect
import os
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import ray

from deployments.ray_adapter import environment

ROOT = Path(__file__).parents[3]
RAY = Path(ray.__file__).parent
NODE, HANDLE = "ray._private.node:Node", "ray.serve.handle:DeploymentHandle"
CLIENT = "ray.serve._private.client:ServeControllerClient"


def moved(what):
    return f"Ray {ray.__version__} no longer has {what}: mend deployments/ray_adapter, or keep the older Ray"


def find(name):
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(moved(name), pytrace=False)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (NODE, "head shutdown_at_exit spawn_reaper"),
        (f"{NODE}.start_api_server", ""),
        (f"{NODE}.dead_processes", ""),
        (f"{NODE}.gcs_address.fget", ""),
        (
            "ray._private.parameter:RayParams",
            "num_cpus num_gpus memory resources object_store_memory temp_dir include_dashboard "
            "include_log_monitor no_monitor dashboard_agent_listen_port",
        ),
        (f"{HANDLE}._init", ""),
        (HANDLE, "deployment_name app_name"),
        ("ray._private.services:start_ray_process", "command process_type"),
        ("ray.experimental.internal_kv:_internal_kv_put", "namespace"),
        ("ray.serve._private.build_app:build_app", "name default_runtime_env"),
        (
            f"{CLIENT}.deploy_applications",
            "wait_for_ingress_deployment_creation wait_for_applications_running",
        ),
        ("ray._private.grpc_utils:init_grpc_channel", "address"),
        ("ray.core.generated.node_manager_pb2_grpc:NodeManagerServiceServicer.PrestartWorkers", ""),
        ("ray.serve:delete", "_blocking"),
        ("ray._raylet:maybe_initialize_job_config", ""),
        ("ray._common.network_utils:build_address", "host port"),
        ("ray.serve._private.replica:add_port_to_grpc_server", "server address"),
        (f"{HANDLE}.options", "_by_reference"),
        ("ray.serve.handle:DeploymentBroadcastResponse._fetch_replica_results_async", ""),
        ("ray.serve._private.replica_result:ReplicaResult.get_async", ""),
        ("ray.serve._private.handle_options:InitHandleOptions", "_run_router_in_separate_loop"),
        ("ray.serve.request_router:PendingRequest", "routing_context"),
        ("ray.serve._private.request_router.common:RequestRoutingContext", "should_backoff"),
    ],
)
def test_names_and_parameters(name, parameters):
    found = inspect.signature(find(name)).parameters
    for parameter in parameters.split():
        assert parameter in found, moved(f"the parameter {parameter} of {name}")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (f"{NODE}.start_head_processes", "self.start_api_server("),
        ("ray.serve.request_router:RequestRouter.__init__", "self._deployment_id ="),
        ("ray.serve._private.deployment_state", "A replica failed to start"),
        ("ray.serve._private.replica:Replica._on_initialized", "add_port_to_grpc_server("),
        ("ray.serve._private.replica:UserCallableWrapper.call_http_entrypoint", "result_queue.put_nowait"),
        ("ray.serve._private.http_util:MessageQueue.fetch_messages_from_queue", "self.get_messages_nowait()"),
        (f"{CLIENT}.deploy_applications", "self.wait_for_proxies_serving("),
        ("ray.serve._private.deploy_utils:get_deploy_args", "deployment_config.version = version"),
        ("ray._private.services:start_raylet", "--num_prestart_python_workers="),
        ("ray._private.services:start_raylet", "--maximum_startup_concurrency="),
        ("ray._common.usage.usage_constants", "KUBERAY_ENV ="),
        ("ray.autoscaler.v2.utils", "node:__internal_head__"),
        # Without this file, Ray asks cloud metadata addresses where it is running.
        ("ray.dashboard.modules.usage_stats.usage_stats_head", "~/ray_bootstrap_config.yaml"),
    ],
)
def test_behaviour_that_only_the_source_shows(name, text):
    if text not in inspect.getsource(find(name)):
        pytest.fail(moved(f"{text!r} in {name}"), pytrace=False)


def test_ray_still_reads_each_variable_that_we_set(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    names = {*environment.quiet_environment(tmp_path), *environment.LEAN}
    # Ray's C++ puts the prefix before the name of a setting.
    unread = {name.removeprefix("RAY_").encode() for name in names if name.startswith(("RAY_", "SERVE_"))}
    assert len(unread) > 15
    sources = (path for part in ("_common", "_private", "serve") for path in (RAY / part).rglob("*.py"))
    for path in (*RAY.glob("_raylet*.so"), *sources):
        data = path.read_bytes()
        unread = {name for name in unread if name not in data}
    assert not unread, moved(f"the variables {unread}")


def test_no_test_can_start_ray_by_accident():
    assert find("ray._private.auto_init_hook:enable_auto_connect") is False


def test_no_other_file_reaches_into_ray():
    private = re.compile(r"\bray\.[\w.]*\b_|(handle|router|node)\._|_by_reference|_deployment_id|__internal_")
    sources = (
        path
        for package in ("deployments", "serve_app", "loadtest")
        for path in (ROOT / package).rglob("*.py")
    )
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]
