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

from deployments.ray_adapter.environment import LEAN, quiet_environment
from deployments.settings import Settings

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
                [sys.executable, "-m", "deployments.ray_adapter.local_driver", str(self.folder), self._order],
                env=LEAN | quiet_environment(self.folder / "home") | {"RAY_AUTH_MODE": "token"},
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
