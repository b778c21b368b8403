"""A private Ray on this machine, run by `local_driver` in a session of its own.

The separate session keeps Ray away from the terminal's signals and output, and marks every process that
it starts, so that all of them can be ended at any moment.
"""

import json
import os
import select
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
_ROOM_TO_START = 32 << 20  # in the temporary folder. Ray's logs and sockets take about one
_ROOM_TO_GO_ON = 1 << 20
_OTHER_FOLDER = "TMPDIR can name another folder, of up to 20 characters"


class ClusterError(Exception):
    """The service did not start, or stopped by itself."""


class LocalCluster:
    """Serves the application that `builder`, an import path, makes of `settings`."""

    def __init__(self, builder: str, settings: Settings) -> None:
        self._order = json.dumps({"builder": builder, "settings": settings.model_dump(mode="json")})
        self._failed = False

    def __enter__(self) -> Self:
        self.folder = _make_folder()
        with (self.folder / "driver.log").open("w") as log:
            self._driver = subprocess.Popen(
                [sys.executable, "-m", "deployments.ray_adapter.local_driver", str(self.folder), self._order],
                env=LEAN | quiet_environment(self.folder / "home") | {"RAY_AUTH_MODE": "token"},
                stdin=subprocess.PIPE,  # a byte asks the driver to drain; its closing means that we have died
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,  # so that `select` tells of every line
                start_new_session=True,
            )
        return self

    def stages(self) -> Iterator[str]:
        """Gives "ray", then "ready", as each is reached. Then blocks until a failure, or `drain`."""
        assert self._driver.stdout
        is_ready = False
        while True:
            # With no room for its files, a process of Ray's may wait for ever for another.
            while not (is_ready or select.select([self._driver.stdout], [], [], 1)[0]):
                _check_room(self.folder.parent, _ROOM_TO_GO_ON)
            report = json.loads(self._driver.stdout.readline() or "{}")
            if "stage" not in report:
                break
            is_ready = is_ready or report["stage"] == "ready"
            yield report["stage"]
        _check_room(self.folder.parent, _ROOM_TO_GO_ON)
        self._failed = True
        reason = report.get("error", "Ray stopped unexpectedly")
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


def _make_folder() -> Path:
    """Not where `tempfile` would, which passes over a full folder and may end in the current one."""
    parent = Path(os.environ.get("TMPDIR") or "/tmp").absolute()
    if not parent.is_dir() or len(f"{parent}/gemma-12345678") > _MAX_FOLDER_LENGTH:
        parent = Path("/tmp")
    _check_room(parent, _ROOM_TO_START)
    try:
        return Path(tempfile.mkdtemp(prefix="gemma-", dir=parent))
    except OSError as error:
        raise ClusterError(f"cannot write in {parent}: {error.strerror}. {_OTHER_FOLDER}") from None


def _check_room(folder: Path, size: int) -> None:
    status = os.statvfs(folder)
    has_inodes = not status.f_files or status.f_favail > size >> 15
    if status.f_bavail * status.f_frsize < size or not has_inodes:
        raise ClusterError(
            f"the temporary folder {folder} is full, and Ray needs {_ROOM_TO_START >> 20} MiB there. "
            f"Make room. {_OTHER_FOLDER}"
        )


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
