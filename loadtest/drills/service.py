"""`gemma-serve serve`, started for one drill."""

import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import psutil

from deployments.router.listener import free_port
from loadtest import SERVE
from loadtest.drills.traffic import Traffic, session
from serve_app.cli.launch import BUILDER


def config_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {"applications": [{"name": "gemma", "import_path": BUILDER, "args": settings}]}


def is_replica(process: psutil.Process, deployment: str) -> bool:
    """Of a deployment whose name starts so."""
    with suppress(psutil.NoSuchProcess):
        title = " ".join(process.cmdline()).split(":")  # ray::ServeReplica:application:deployment
        return title[2:3] == ["ServeReplica"] and title[4].startswith(deployment)
    return False


def serve_replicas(parent: psutil.Process, deployment: str) -> list[psutil.Process]:
    return [process for process in parent.children(recursive=True) if is_replica(process, deployment)]


@contextmanager
def started(*flags: str, log: list[str] | None = None) -> Iterator[psutil.Process]:
    """Once it is ready. The lines of its log are added to `log`, and all but its requests' are shown."""
    is_ready = threading.Event()

    def read(lines: Iterable[str]) -> None:
        for line in lines:
            if line.startswith("curl "):
                is_ready.set()
            elif " router: request " not in line:
                print(line, end="", file=sys.stderr)
                if log is not None:
                    log.append(line)

    command = [*SERVE, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        reader = threading.Thread(target=read, args=(server.stdout,), daemon=True)
        reader.start()
        try:
            while not is_ready.wait(0.01):
                if server.poll() is not None:
                    raise SystemExit("the service did not start")
            yield psutil.Process(server.pid)
        finally:
            server.terminate()
            reader.join()


@asynccontextmanager
async def service(model: str, flags: str, max_tokens: int) -> AsyncIterator[tuple[psutil.Process, Traffic]]:
    port = free_port()
    with started("--model", model, "--name", "drill", "--port", str(port), *flags.split()) as server:
        async with session(port) as http:
            yield server, Traffic(http, "drill", max_tokens, port)
