"""`gemma-serve serve`, started for one drill."""

import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from deployments.router.listener import free_port
from loadtest.drills.traffic import Traffic, session


def is_replica(process: psutil.Process, deployment: str) -> bool:
    """Of a deployment whose name starts so."""
    with suppress(psutil.NoSuchProcess):
        title = " ".join(process.cmdline()).split(":")  # ray::ServeReplica:application:deployment
        return title[2:3] == ["ServeReplica"] and title[4].startswith(deployment)
    return False


def serve_replicas(parent: psutil.Process, deployment: str) -> list[psutil.Process]:
    return [process for process in parent.children(recursive=True) if is_replica(process, deployment)]


@asynccontextmanager
async def service(model: str, flags: str, max_tokens: int) -> AsyncIterator[tuple[psutil.Process, Traffic]]:
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "serve_app.cli",
        "serve",
        "--model",
        model,
        "--name",
        "drill",
        "--port",
        str(port),
    ]
    with subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE) as server:
        try:
            if not (server.stdout and server.stdout.readline()):  # it prints a curl line once it is ready
                raise SystemExit("the service did not start")
            async with session(port) as http:
                yield psutil.Process(server.pid), Traffic(http, "drill", max_tokens, port)
        finally:
            server.terminate()
