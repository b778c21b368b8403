"""A private Ray on this machine, run by `local_driver` in a session of its own.

The separate session keeps Ray away from the terminal's signals and output, and marks every process that
it starts, so that all of them can be ended at any moment.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from deployments.environment import quiet_environment
from deployments.settings import Settings

# Machinery that only Ray's dashboard and autoscaler read, and that costs CPU even when idle.
_LEAN = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_enable_worker_prestart": "0",  # it would start a Python for every core
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}

_MAX_FOLDER_LENGTH = 35  # Ray puts sockets 70 characters below, and their paths may have 107


class ClusterError(Exception):
    """The service did not start, or stopped by itself."""


class LocalCluster:
    """Serves the application that `builder`, an import path, makes of `settings`."""

    def __init__(self, builder: str, settings: Settings) -> None:
        self._order = json.dumps({"builder": builder, "settings": settings.model_dump(mode="json")})
        self._failed = False

    def __enter__(self) -> Self:
        short = len(tempfile.gettempdir()) + len("/gemma-12345678") <= _MAX_FOLDER_LENGTH
        self.folder = Path(tempfile.mkdtemp(prefix="gemma-", dir=None if short else "/tmp"))
        with (self.folder / "driver.log").open("w") as log:
            self._driver = subprocess.Popen(
                [sys.executable, "-m", "deployments.local_driver", str(self.folder), self._order],
                env=_LEAN | quiet_environment(self.folder / "home"),
                stdin=subprocess.PIPE,  # a byte asks the driver to drain; its closing means that we have died
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        return self

    def stages(self) -> Iterator[str]:
        """Gives "ray", then "ready", as each is reached. Then blocks until a failure, or `drain`."""
        assert self._driver.stdout
        reason = "Ray stopped unexpectedly"
        for line in self._driver.stdout:
            report = json.loads(line)
            if "error" in report:
                reason = report["error"]
                break
            yield report["stage"]
        self._failed = True
        raise ClusterError(f"{reason}\nRay's logs are in {self.folder}")

    def drain(self) -> None:
        """Have the service refuse new connections and finish its requests. `stages` then gives "drained"."""
        assert self._driver.stdin
        os.write(self._driver.stdin.fileno(), b"\n")

    def __exit__(self, *_: object) -> None:
        kill_session(self._driver.pid)
        self._driver.communicate()
        if not self._failed:
            shutil.rmtree(self.folder, ignore_errors=True)


def kill_session(session_id: int) -> None:
    """Kill the processes of a session, except the caller. Repeats, because one may be starting another."""
    while members := [process for process in psutil.process_iter() if _is_member(process, session_id)]:
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_member(process: psutil.Process, session_id: int) -> bool:
    try:
        return (
            process.pid != os.getpid()
            and os.getsid(process.pid) == session_id
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except (OSError, psutil.Error):
        return False
