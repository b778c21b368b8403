"""The process that `LocalCluster` starts. It runs Ray and Serve, and reports as JSON lines on stdout."""

import asyncio
import json
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.schema import ApplicationStatus

from deployments.ray_adapter import internals
from deployments.ray_adapter.application import SUPERVISOR, Application
from deployments.ray_adapter.failures import explain, root_cause
from deployments.ray_adapter.local_cluster import ClusterError, kill_session, session_members
from deployments.ray_adapter.log_sweep import SWEEP_S, sweep_logs
from deployments.ray_adapter.model_applications import deployment_name
from deployments.ray_adapter.supervisor_deployment import Outcome
from deployments.settings import Settings
from gemma_engine.errors import ModelError

NAME = "gemma"
POLL_S = 0.1

Builder = Callable[[Settings], Application]


def main(order: dict[str, Any]) -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what Ray prints belongs in the log

    def report(**fields: str) -> None:
        print(json.dumps(fields), file=reports)

    lifeline = os.dup(0)
    draining = threading.Event()
    threading.Thread(
        target=_obey_parent, args=(lifeline, Path(order["folder"]), draining), daemon=True
    ).start()
    try:
        _run(order, report, draining)
    except Exception as error:
        report(error=_explain(error))
    threading.Event().wait()  # the parent ends the whole session


def _run(order: dict[str, Any], report: Callable[..., None], draining: threading.Event) -> None:
    folder = Path(order["folder"])
    parent = socket.socket(fileno=order["changes"])
    given = map(Settings.model_validate_json, parent.makefile())
    head = internals.Head(folder, order["memory"])
    ray.init(address=head.address, log_to_driver=False)
    report(stage="ray")
    build = resolve_name(order["builder"])
    settings = next(given)
    application = build(settings)
    serve.start(proxy_location="Disabled")
    _deploy(application)
    while not _is_running(settings):
        time.sleep(POLL_S)
    report(stage="ready")

    threading.Thread(target=_take_changes, args=(given, build, parent), daemon=True).start()
    threading.Thread(target=_keep_sweeping, args=(folder,), daemon=True).start()
    while not draining.wait(1):
        if dead := head.stopped_processes():
            raise ClusterError(f"Ray's {dead[0]} process stopped")
    asyncio.run(_drain())
    report(stage="drained")


def _deploy(application: Application) -> None:
    serve.run_many([serve.RunTarget(application, NAME)], wait_for_applications_running=False)


async def _drain() -> None:
    await serve.get_app_handle(NAME).drain.remote()


def _is_running(settings: Settings) -> bool:
    """Raise at the first replica that fails to start, where Serve would try again.

    Models on demand need only be listed. An early request may wake one, and is then told of any failure.
    """
    on_demand = {deployment_name(model) for model in settings.models if model.on_demand}
    applications = serve.status().applications.values()
    needed = [each for each in applications if on_demand.isdisjoint(each.deployments)]
    for application in needed:
        messages = [each.message for each in application.deployments.values()]
        failures = list(filter(internals.has_failed_to_start, messages))
        if failures or application.status == ApplicationStatus.DEPLOY_FAILED:
            print(*failures, application.message, file=sys.stderr, flush=True)
            raise ClusterError(explain(failures[0] if failures else application.message))
    are_all_listed = len(applications) > len(settings.models)
    return are_all_listed and all(each.status == ApplicationStatus.RUNNING for each in needed)


def _take_changes(given: Iterator[Settings], build: Builder, parent: socket.socket) -> None:
    for settings in given:
        answer: dict[str, object]
        try:
            answer = {"is_applied": asyncio.run(_change(build(settings)))}
        except Exception as error:
            answer = {"error": _explain(error)}
        parent.sendall(f"{json.dumps(answer)}\n".encode())


async def _change(application: Application) -> bool:
    supervisor = internals.method(internals.new_handle(SUPERVISOR, NAME), "outcome")

    async def next_outcome(after: Outcome | None) -> Outcome:
        while True:
            with suppress(Exception):  # a supervisor that dies is replaced, and carries on
                if (outcome := await supervisor.remote()) not in (None, after):
                    return outcome
            await asyncio.sleep(POLL_S)

    try:
        earlier = await next_outcome(None)
        _deploy(application)
        return not (await next_outcome(earlier)).refusal
    finally:
        await supervisor.shutdown_async()


def _keep_sweeping(folder: Path) -> None:
    while True:
        time.sleep(SWEEP_S)
        with suppress(OSError, psutil.Error):
            sweep_logs(folder, [psutil.Process(), *session_members(os.getpid())])


def _explain(error: Exception) -> str:
    if isinstance(error, ClusterError | ModelError):
        return str(error)
    traceback.print_exception(error)
    return f"Ray failed: {root_cause(str(error)) or type(error).__name__}"


def _obey_parent(lifeline: int, folder: Path, draining: threading.Event) -> None:
    while os.read(lifeline, 1):
        draining.set()
    kill_session(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
