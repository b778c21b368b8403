"""`gemma-serve serve`, started for one drill."""

import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from deployments.router.listener import free_port
from loadtest.drills.traffic import Traffic, session


def serve_replicas(parent: psutil.Process, deployment: str) -> list[psutil.Process]:
    """The processes below `parent` that are replicas of a deployment whose name starts so."""
    found = []
    for process in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline()).split(":")  # ray::ServeReplica:application:deployment
            if title[2:3] == ["ServeReplica"] and title[4].startswith(deployment):
                found.append(process)
    return found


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
                yield psutil.Process(server.pid), Traffic(http, "drill", max_tokens)
        finally:
            server.terminate()
