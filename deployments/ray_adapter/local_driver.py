"""The process that `LocalCluster` starts. It runs Ray and Serve, and reports as JSON lines on stdout."""

import asyncio
import json
import os
import re
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

import ray
from ray import serve
from ray.serve.schema import ApplicationStatus

from deployments.ray_adapter import internals
from deployments.ray_adapter.local_cluster import ClusterError, kill_session
from deployments.settings import Settings
from deployments.sizing import share_cores


def main(folder: Path, builder: str, settings: Settings) -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what Ray prints belongs in the log

    def report(**fields: str) -> None:
        print(json.dumps(fields), file=reports)

    lifeline = os.dup(0)
    draining = threading.Event()
    threading.Thread(target=_obey_parent, args=(lifeline, folder, draining), daemon=True).start()
    try:
        _run(folder, builder, share_cores(settings), report, draining)
    except ClusterError as error:
        report(error=str(error))
    except Exception as error:
        traceback.print_exc()
        report(error=f"Ray failed: {_root_cause(str(error)) or type(error).__name__}")
    threading.Event().wait()  # the parent ends the whole session


def _run(
    folder: Path, builder: str, settings: Settings, report: Callable[..., None], draining: threading.Event
) -> None:
    head = internals.Head(folder, cpus=sum(m.most_replicas * (m.threads or 1) for m in settings.models))
    ray.init(address=head.address, log_to_driver=False)
    report(stage="ray")
    application = resolve_name(builder)(settings)
    serve.start(proxy_location="Disabled")
    serve.run_many([serve.RunTarget(application)], wait_for_applications_running=False)
    while not _is_running():
        time.sleep(0.2)
    report(stage="ready")
    while not draining.wait(1):
        if dead := head.stopped_processes():
            raise ClusterError(f"Ray's {dead[0]} process stopped")
    asyncio.run(_drain())
    report(stage="drained")


async def _drain() -> None:
    await serve.get_app_handle("default").drain.remote()


def _is_running() -> bool:
    """Raise at the first replica that fails to start, where Serve would try again."""
    (application,) = serve.status().applications.values()
    for deployment in application.deployments.values():
        if internals.has_failed_to_start(deployment.message):
            raise ClusterError(_explain(deployment.message))
    if application.status == ApplicationStatus.DEPLOY_FAILED:
        raise ClusterError(_explain(application.message))
    return application.status == ApplicationStatus.RUNNING


def _explain(message: str) -> str:
    print(message, file=sys.stderr, flush=True)
    cause = _root_cause(message)
    return cause.removeprefix("gemma_engine.errors.ModelError: ") or (
        "a replica died while starting. If memory ran out, lower --max-context or --precision"
    )


def _root_cause(text: str) -> str:
    """The innermost exception of the tracebacks that Ray has nested in `text`."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    starts = [match.start() for match in re.finditer(r"^[\w.]*(?:Error|Exception): ", text, re.MULTILINE)]
    return text[starts[-1] :].strip() if starts else ""


def _obey_parent(lifeline: int, folder: Path, draining: threading.Event) -> None:
    while os.read(lifeline, 1):
        draining.set()
    kill_session(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    order = json.loads(sys.argv[2])
    main(Path(sys.argv[1]), order["builder"], Settings.model_validate(order["settings"]))
