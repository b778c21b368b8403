"""A head and two workers on separate hosts, set up as docs/deploy.md says, through faults and a redeploy.

    python -m loadtest.drills.cluster SMALL_MODEL

It deploys the first two variants of configs/gemma-3-several.yaml as that model, with one thread a replica,
short scaling delays and a router on each host. It needs root and nftables.
"""

import argparse
import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import yaml

from gemma_engine.loading import fetch
from loadtest.drills.hosts import Host, enter_private_network
from loadtest.drills.service import is_replica
from loadtest.drills.traffic import Traffic, session

ROOT = Path(__file__).parents[2]
BUSY = "gemma-3-270m-it"
IDLE = "gemma-3-1b-it"
PORT = 8000
OUTAGE_S = 60  # long enough for Ray to give a node up
PATIENCE_S = 120
LONGEST_S = 1800
STARTED = time.monotonic()


class Cluster:
    def __init__(self, model: Path, root: Path) -> None:
        cpus = list(map(str, sorted(os.sched_getaffinity(0))))
        self.head = Host("head", 1, root, ",".join(cpus))
        self.workers = [Host(f"worker-{n}", 2 + n, root, ",".join(cpus[n::2] or cpus)) for n in range(2)]
        self.hosts = [self.head, *self.workers]
        for worker in self.workers:  # the head has no weights
            (shutil.copytree if model.is_dir() else shutil.copy)(model, worker.folder / model.name)
        self.config = _shrunken_config(self.head.home / model.name)
        self.application = self.config["applications"][0]
        self._services: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._on_head(_ray_start(self.head, "--head --num-cpus=0"))
        token = Path(".cache/gemma-serve/ray-home/.ray/auth_token")
        for worker in self.workers:
            (worker.folder / token).parent.mkdir(parents=True)
            shutil.copy(self.head.folder / token, worker.folder / token)
            self._services.append(asyncio.create_task(self._keep_joined(worker)))

    async def deploy(self) -> None:
        (self.head.folder / "config.yaml").write_text(yaml.safe_dump(self.config))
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


def _shrunken_config(model: Path) -> dict[str, Any]:
    config = yaml.safe_load((ROOT / "configs" / "gemma-3-several.yaml").read_text())
    config["proxy_location"] = "EveryNode"
    config["http_options"] = {"host": "0.0.0.0", "port": PORT}
    args = config["applications"][0]["args"]
    args |= {"routers": 3, "spread_routers": True, "no_auth": True, "models": args["models"][:2]}
    for entry in args["models"]:
        entry |= {"model": str(model), "threads": 1, "max_batch": 4, "max_context": 1024}
        entry["autoscaling"] = {"max_replicas": 2, "upscale_delay_s": 2, "downscale_delay_s": 30}
    config["applications"][0]["deployments"].append({"name": f"model-{BUSY}", "max_replicas_per_node": 1})
    return config


async def drill(cluster: Cluster) -> bool:
    await cluster.start()
    await cluster.deploy()
    await _until(lambda: cluster.replicas(f"model-{BUSY}"))
    cluster.replicas(f"model-{BUSY}")[0].kill()
    async with session(PORT, cluster.head.address) as http:
        traffic = Traffic(http, BUSY, max_tokens=48)
        await _recover(cluster, traffic, "ready, though a replica was killed as it loaded", replicas=1)
        await traffic.mix()
        await traffic.learn()
        async with _locust(cluster.head) as locust, traffic.flowing(clients=2), traffic.watching_counters():
            await _recover(cluster, traffic, "scaled up")
            await _suffer_faults(cluster, traffic)
            await _change_batching(cluster, Traffic(http, IDLE, 1))
            old = cluster.replicas("")
            cluster.application["args"]["max_queue"] = 1000  # any change of `args` restarts everything
            await cluster.deploy()
            await _until(lambda: not set(old) & set(cluster.replicas("")))
            await _recover(cluster, traffic, "redeployed")
        await _lose_a_router(cluster, traffic)
        await _recover(cluster, traffic, "scaled down", replicas=1)
        return traffic.verdict() and locust.returncode == 0


async def _suffer_faults(cluster: Cluster, traffic: Traffic) -> None:
    def busiest() -> Host:
        return max(cluster.workers, key=lambda worker: len(cluster.replicas("model-", worker)))

    async def outage(what: str, may_be_back: bool = False) -> None:
        """Every model must be served without that worker, which may soon have a replica again."""
        started = time.monotonic()
        await asyncio.sleep(1)
        traffic.check(0, await traffic.read(0))
        _say(f"{what}; a new request was answered {time.monotonic() - started:.0f} s later")
        await asyncio.sleep(started + OUTAGE_S - time.monotonic())
        await _until_healthy(traffic.http, (1, 2) if may_be_back else (1,))

    (worker := busiest()).signal(signal.SIGKILL)
    await outage(f"killed {worker.name}", may_be_back=True)
    await _recover(cluster, traffic, "it has joined again")

    (worker := busiest()).cut_off()
    await outage(f"cut {worker.name} off")
    worker.reconnect()
    await _recover(cluster, traffic, "healed it")

    (worker := busiest()).signal(signal.SIGSTOP)
    await outage(f"froze {worker.name}")
    worker.signal(signal.SIGCONT)
    await _recover(cluster, traffic, "woke it")


async def _recover(cluster: Cluster, traffic: Traffic, what: str, replicas: int = 2) -> None:
    """Wait until every host answers, through a router of its own, with that many busy replicas."""
    for host in cluster.hosts * 2:  # twice, since one that has been given up may answer for a moment
        async with session(PORT, host.address) as http:
            await _until(partial(cluster.replicas, "Router", host))
            await _until_healthy(http, (replicas,))
        await asyncio.sleep(2)
    _say(f"{what}; {await traffic.metric('gemma:resumes_total'):.0f} streams resumed so far")


async def _until_healthy(http: aiohttp.ClientSession, busy_replicas: tuple[int, ...]) -> None:
    """A long wait says what it is for, so that a stall of the drill can be told from one of the service."""
    wanted = [{BUSY: count, IDLE: 1} for count in busy_replicas]
    speak_at = time.monotonic() + PATIENCE_S
    while (found := await _health(http)) not in wanted:
        if time.monotonic() > speak_at:
            _say(f"waiting for one of {wanted}, and /health gives {found}")
            speak_at += PATIENCE_S
        await asyncio.sleep(1)


async def _health(http: aiohttp.ClientSession) -> dict[str, int] | None:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(10), http.get("/health", raise_for_status=True) as response:
            return (await response.json())["replicas"]
    return None


async def _change_batching(cluster: Cluster, traffic: Traffic) -> None:
    async def prompts_beyond_one_a_batch() -> float:
        before = [await traffic.metric(f"gemma:router_batch_size_{part}") for part in ("sum", "count")]
        body = {"model": traffic.model, "prompt": ["a", "b", "c"], "max_tokens": 1}
        async with traffic.http.post("/v1/completions", json=body) as response:
            response.raise_for_status()
        after = [await traffic.metric(f"gemma:router_batch_size_{part}") for part in ("sum", "count")]
        return (after[0] - before[0]) - (after[1] - before[1])

    processes = cluster.replicas("")
    if await prompts_beyond_one_a_batch() != 2:
        raise SystemExit("three prompts did not share a batch")
    cluster.application["deployments"][0]["user_config"]["batch_size"] = 1
    await cluster.deploy()
    while await prompts_beyond_one_a_batch():
        await asyncio.sleep(1)
    if not set(processes) <= set(cluster.replicas("")):
        raise SystemExit("changing user_config restarted a replica")
    _say("changed the batch size with no restart")


async def _lose_a_router(cluster: Cluster, traffic: Traffic) -> None:
    """The head's. Its stream must break visibly, and every host's port must go on serving."""
    body = {"model": BUSY, "prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": True}
    async with traffic.http.post("/v1/completions", json=body, raise_for_status=True) as stream:
        cluster.replicas("Router", cluster.head)[0].kill()
        with suppress(aiohttp.ClientPayloadError):
            traffic.faults.append(
                f"a stream on a killed router closed as if whole: {(await stream.text())[-80:]}"
            )
    for host in cluster.hosts:
        async with session(PORT, host.address) as http:
            traffic.check(0, await Traffic(http, BUSY, traffic.max_tokens).read(0))
    _say("killed the head's router")


@asynccontextmanager
async def _locust(host: Host) -> AsyncIterator[subprocess.Popen[bytes]]:
    flags = f"--headless -u 6 -r 6 -t {LONGEST_S}s --stop-timeout 120 --only-summary --model {BUSY}"
    flags += f" --host http://{host.address}:{PORT} Chat Completion"
    command = [sys.executable, "-m", "locust", "-f", str(ROOT / "loadtest" / "locustfile.py"), *flags.split()]
    locust = subprocess.Popen(command)
    try:
        yield locust
    finally:
        locust.terminate()
        await asyncio.to_thread(locust.wait)


async def _until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.5)


def _say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s: {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    model = fetch(parser.parse_args().model)
    enter_private_network("-m", "loadtest.drills.cluster", model)
    root = Path(tempfile.mkdtemp(prefix="g", dir="/tmp"))  # short, for Ray's sockets
    print(f"The hosts' files and logs are in {root}", flush=True)
    has_passed = asyncio.run(asyncio.wait_for(drill(Cluster(Path(model), root)), LONGEST_S))
    if has_passed:
        shutil.rmtree(root, ignore_errors=True)
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
