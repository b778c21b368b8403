"""A head and two workers on separate hosts, set up as docs/deploy.md says."""

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import psutil
import yaml

from loadtest.drills.hosts import Host
from loadtest.drills.service import is_replica


class Cluster:
    def __init__(self, root: Path) -> None:
        cpus = list(map(str, sorted(os.sched_getaffinity(0))))
        self.head = Host("head", 1, root, ",".join(cpus))
        self.workers = [Host(f"worker-{n}", 2 + n, root, ",".join(cpus[n::2] or cpus)) for n in range(2)]
        self.hosts = [self.head, *self.workers]
        self._services: list[asyncio.Task[None]] = []

    def give_workers(self, path: Path) -> Path:
        """The head has no weights. Gives the path by which they all know it."""
        for worker in self.workers:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, worker.folder / path.name)
        return self.head.home / path.name

    async def start(self) -> None:
        await self._on_head(_ray_start(self.head, "--head --num-cpus=0"))
        token = Path(".cache/gemma-serve/ray-home/.ray/auth_token")
        for worker in self.workers:
            (worker.folder / token).parent.mkdir(parents=True)
            shutil.copy(self.head.folder / token, worker.folder / token)
            self._services.append(asyncio.create_task(self._keep_joined(worker)))

    async def deploy(self, config: dict[str, Any]) -> None:
        (self.head.folder / "config.yaml").write_text(yaml.safe_dump(config))
        await self._on_head(f"exec --multi-node serve deploy {self.head.home}/config.yaml")

    def replicas(self, deployment: str, *hosts: Host) -> list[psutil.Process]:
        return [p for host in hosts or self.hosts for p in host.processes() if is_replica(p, deployment)]

    async def _on_head(self, command: str) -> None:
        if await self.head.gemma_serve(command):
            raise SystemExit(f"`gemma-serve {command}` failed: see {self.head.folder}/commands.log")

    async def _keep_joined(self, worker: Host) -> None:
        """As a service manager would."""
        while True:
            await worker.gemma_serve(
                _ray_start(worker, f"--block --address={self.head.address}:6379 --num-cpus=3")
            )
            worker.signal(signal.SIGKILL)
            await asyncio.sleep(5)


def _ray_start(host: Host, flags: str) -> str:
    flags += f" --node-ip-address={host.address} --object-store-memory=268435456"
    return f"exec --multi-node ray start {flags}"


def run_on_cluster(drill: Callable[[Cluster], Coroutine[Any, Any, bool]], longest_s: float) -> bool:
    """Inside the private network."""
    root = Path(tempfile.mkdtemp(prefix="g", dir="/tmp"))  # short, for Ray's sockets
    print(f"The hosts' files and logs are in {root}", flush=True)
    has_passed = asyncio.run(asyncio.wait_for(drill(Cluster(root)), longest_s))
    if has_passed:
        shutil.rmtree(root, ignore_errors=True)
    return has_passed
