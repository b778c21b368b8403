"""A private Ray on this machine, run by `local_driver` in a session of its own.

The separate session keeps Ray away from the terminal's signals and output, and marks every process that
it starts, so that all of them can be ended at any moment.
"""

import fcntl
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from deployments.logs import PIPE_VARIABLE, PipeHandler, reading_logs
from deployments.ray_adapter.environment import LEAN, quiet_environment
from deployments.settings import Settings

_ANY_MEMORY = 1 << 44
_MAX_FOLDER_LENGTH = 35  # Ray puts sockets 70 characters below, and their paths may have 107
_ROOM_TO_START = 32 << 20  # in the temporary folder. Ray's logs and sockets take about one
_ROOM_TO_GO_ON = 1 << 20
_OTHER_FOLDER = "TMPDIR can name another folder, of up to 20 characters"


class ClusterError(Exception):
    """The service did not start, or stopped by itself."""


class LocalCluster:
    """Serves the application that `builder`, an import path, makes. Entering it starts Ray.

    Its replicas may reserve so much `memory` together. `on_log` is given their entries, on another thread.
    """

    def __init__(
        self,
        builder: str,
        memory: int = _ANY_MEMORY,
        on_log: Callable[[dict[str, Any]], None] = lambda entry: None,
    ) -> None:
        self._builder = builder
        self._memory = memory
        self._on_log = on_log
        self._failed = False

    def __enter__(self) -> Self:
        self.folder = _make_folder()
        with ExitStack() as stack:
            stack.callback(self._remove_folder)
            stack.enter_context(_kept_from_cleaners(self.folder))
            stack.enter_context(reading_logs(self.folder / "log", self._on_log))
            ours, theirs = socket.socketpair()
            self._changes = stack.enter_context(ours)
            with theirs:
                self._driver = self._start_driver(theirs.fileno())
            stack.callback(self._driver.communicate)
            stack.callback(kill_session, self._driver.pid)
            self._stack = stack.pop_all()
        return self

    def stages(self, settings: Settings) -> Iterator[str]:
        """Gives "ray", then "ready", as each is reached. Then blocks until a failure, or `drain`."""
        assert self._driver.stdout
        is_ready = False
        with suppress(OSError):  # a driver that has died gives its own cause
            self._send(settings)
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

    def log_handler(self) -> PipeHandler:
        """For the caller's own lines, which then cannot hold it up. Close it before leaving."""
        return PipeHandler(str(self.folder / "log"), "command")

    def change(self, settings: Settings) -> bool:
        """Wait until the service runs with these, or has refused them. Its log then says why."""
        self._send(settings)
        with self._changes.makefile() as answers:
            answer = json.loads(answers.readline() or '{"error": "Ray has stopped"}')
        if "error" in answer:
            raise ClusterError(answer["error"])
        return answer["is_applied"]

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _send(self, settings: Settings) -> None:
        self._changes.sendall(f"{settings.model_dump_json()}\n".encode())

    def _start_driver(self, changes: int) -> subprocess.Popen[bytes]:
        order = {
            "builder": self._builder,
            "memory": self._memory,
            "folder": str(self.folder),
            "changes": changes,
        }
        own = {"RAY_AUTH_MODE": "token", PIPE_VARIABLE: str(self.folder / "log")}
        environment = LEAN | quiet_environment(self.folder / "home") | own
        # Workers start before they are needed, and import the application while they wait.
        environment["RAY_preload_python_modules"] += f",{self._builder.partition(':')[0]}"
        with (
            (self.folder / "driver.log").open("w") as log,
            _inherited_as_blocked(signal.SIGTERM, signal.SIGHUP),
        ):
            return subprocess.Popen(
                [sys.executable, "-m", "deployments.ray_adapter.local_driver", json.dumps(order)],
                env=environment,
                stdin=subprocess.PIPE,  # a byte asks the driver to drain; its closing means that we have died
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,  # so that `select` tells of every line
                pass_fds=[changes],
                start_new_session=True,
            )

    def _remove_folder(self) -> None:
        if not self._failed:
            shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def _inherited_as_blocked(*signals: int) -> Iterator[None]:
    """A service manager may signal every process. Ray's would stop at once, and nothing could drain."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _kept_from_cleaners(folder: Path) -> Iterator[None]:
    """systemd-tmpfiles would remove Ray's sockets and token after ten days, but it spares a locked folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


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
    while members := session_members(session_id):
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def session_members(session_id: int) -> list[psutil.Process]:
    return [process for process in psutil.process_iter() if _is_member(process, session_id)]


def _is_member(process: psutil.Process, session_id: int) -> bool:
    try:
        return (
            process.pid != os.getpid()
            and os.getsid(process.pid) == session_id
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except (OSError, psutil.Error):
        return False
