"""A head and two workers on separate hosts, set up as docs/deploy.md says, through faults and a redeploy.

    python -m loadtest.drills.cluster SMALL_MODEL

It deploys the first two variants of configs/gemma-3-several.yaml as that model, with one thread a replica,
short scaling delays and a router on each host. It needs root and nftables.
"""

import argparse
import asyncio
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import yaml

from gemma_engine.loading import fetch
from loadtest.drills.hosts import Host, enter_private_network
from loadtest.drills.ray_cluster import Cluster, run_on_cluster
from loadtest.drills.running import LONGEST_S, ROOT, locust, say, until
from loadtest.drills.traffic import Traffic, session

BUSY = "gemma-3-270m-it"
IDLE = "gemma-3-1b-it"
PORT = 8000
OUTAGE_S = 60  # long enough for Ray to give a node up
PATIENCE_S = 120


def _shrunken_config(model: Path) -> dict[str, Any]:
    config = yaml.safe_load((ROOT / "configs" / "gemma-3-several.yaml").read_text())
    config["proxy_location"] = "EveryNode"
    config["http_options"] = {"host": "0.0.0.0", "port": PORT}
    args = config["applications"][0]["args"]
    args |= {"routers": 3, "spread_routers": True, "no_auth": True, "models": args["models"][:2]}
    for entry in args["models"]:
        entry |= {"model": str(model), "threads": 1, "max_batch": 4, "max_context": 1024}
        entry["autoscaling"] = {"max_replicas": 2, "upscale_delay_s": 2, "downscale_delay_s": 30}
    args["models"][0]["max_replicas_per_node"] = 1
    return config


async def drill(model: Path, cluster: Cluster) -> bool:
    config = _shrunken_config(cluster.give_workers(model))
    await cluster.start()
    await cluster.deploy(config)
    await until(lambda: cluster.replicas(f"model-{BUSY}"))
    cluster.replicas(f"model-{BUSY}")[0].kill()
    async with session(PORT, cluster.head.address) as http:
        traffic = Traffic(http, BUSY, max_tokens=48)
        await _recover(cluster, traffic, "ready, though a replica was killed as it loaded", replicas=1)
        await traffic.mix()
        await traffic.learn()
        load = locust(f"http://{cluster.head.address}:{PORT}", BUSY, users=6)
        async with load as users, traffic.flowing(clients=2), traffic.watching_counters():
            await _recover(cluster, traffic, "scaled up")
            await _suffer_faults(cluster, traffic)
            await _change_batching(cluster, config, Traffic(http, IDLE, 1))
            cluster.replicas("Supervisor")[0].kill()
            old = cluster.replicas("Router") + cluster.replicas("model-")
            args = config["applications"][0]["args"]
            args["request_timeout_s"] = 3000  # which replaces the routers
            for entry in args["models"]:
                entry["token_gap_ms"] = 400  # and this the replicas
            await cluster.deploy(config)
            await until(lambda: not set(old) & set(cluster.replicas("")))
            await _recover(cluster, traffic, "killed the supervisor, and replaced every router and replica")
        await _lose_a_router(cluster, traffic)
        await _recover(cluster, traffic, "scaled down", replicas=1)
        return traffic.verdict() and users.returncode == 0


async def _suffer_faults(cluster: Cluster, traffic: Traffic) -> None:
    def busiest() -> Host:
        return max(cluster.workers, key=lambda worker: len(cluster.replicas("model-", worker)))

    async def outage(what: str, may_be_back: bool = False) -> None:
        """Every model must be served without that worker, which may soon have a replica again."""
        started = time.monotonic()
        await asyncio.sleep(1)
        traffic.check(0, await traffic.read(0))
        say(f"{what}; a new request was answered {time.monotonic() - started:.0f} s later")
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
            await until(partial(cluster.replicas, "Router", host))
            await _until_healthy(http, (replicas,))
        await asyncio.sleep(2)
    say(f"{what}; {await traffic.metric('gemma:resumes_total'):.0f} streams resumed so far")


async def _until_healthy(http: aiohttp.ClientSession, busy_replicas: tuple[int, ...]) -> None:
    """A long wait says what it is for, so that a stall of the drill can be told from one of the service."""
    wanted = [{BUSY: count, IDLE: 1} for count in busy_replicas]
    speak_at = time.monotonic() + PATIENCE_S
    while (found := await _health(http)) not in wanted:
        if time.monotonic() > speak_at:
            say(f"waiting for one of {wanted}, and /health gives {found}")
            speak_at += PATIENCE_S
        await asyncio.sleep(1)


async def _health(http: aiohttp.ClientSession) -> dict[str, int] | None:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(10), http.get("/health", raise_for_status=True) as response:
            return (await response.json())["replicas"]
    return None


async def _change_batching(cluster: Cluster, config: dict[str, Any], traffic: Traffic) -> None:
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
    config["applications"][0]["deployments"][0]["user_config"]["batch_size"] = 1
    await cluster.deploy(config)
    while await prompts_beyond_one_a_batch():
        await asyncio.sleep(1)
    if not set(processes) <= set(cluster.replicas("")):
        raise SystemExit("changing user_config restarted a replica")
    say("changed the batch size with no restart")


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
    say("killed the head's router")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    model = fetch(parser.parse_args().model)
    enter_private_network("-m", "loadtest.drills.cluster", model)
    raise SystemExit(not run_on_cluster(partial(drill, Path(model)), LONGEST_S))


if __name__ == "__main__":
    main()
