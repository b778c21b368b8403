"""A head and two worker nodes on this machine, through `serve deploy`: scaling, a lost node, and redeploying.

    gemma-serve exec python -m loadtest.drills.cluster SMALL_MODEL

It deploys configs/gemma-3-several.yaml with that model for each variant, one thread a replica, short scaling
delays and two routers.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml
from ray.cluster_utils import Cluster

from deployments.router.listener import free_port
from deployments.settings import Address
from loadtest.drills.service import serve_replicas
from loadtest.drills.traffic import Traffic, session
from serve_app.cli.launch import wait_until_healthy

ROOT = Path(__file__).parents[2]
BUSY_MODEL = "gemma-3-270m-it"
STARTED = time.monotonic()


def shrunken_config(model: str, port: int) -> dict[str, Any]:
    config = yaml.safe_load((ROOT / "configs" / "gemma-3-several.yaml").read_text())
    config["http_options"]["port"] = port
    args = config["applications"][0]["args"]
    args["routers"] = 2
    for entry in args["models"]:
        entry |= {"model": model, "threads": 1, "max_batch": 4, "max_context": 1024}
        entry["autoscaling"] = {"max_replicas": 2, "upscale_delay_s": 2, "downscale_delay_s": 10}
    return config


def add_node(cluster: Cluster, **options: Any) -> Any:
    # With ports left to chance, a raylet on a busy machine can give up waiting for its agent.
    ports = (
        "dashboard_agent_listen_port",
        "metrics_agent_port",
        "metrics_export_port",
        "runtime_env_agent_port",
    )
    sizes: dict[str, Any] = {"object_store_memory": 1 << 27, "memory": 8 << 30, "resources": {"TPU": 0}}
    sizes |= {name: free_port() for name in ports}
    return cluster.add_node(**sizes, **options)


async def drill(cluster: Cluster, model: str, folder: Path) -> bool:
    port, dashboard = free_port(), free_port()
    add_node(cluster, num_cpus=0, include_dashboard=True, dashboard_port=dashboard, temp_dir=str(folder))
    workers = [add_node(cluster, num_cpus=4) for _ in range(2)]
    config = shrunken_config(model, port)

    async def deploy() -> None:
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        command = [
            "serve",
            "deploy",
            "--address",
            f"http://127.0.0.1:{dashboard}",
            str(folder / "config.yaml"),
        ]
        await asyncio.to_thread(subprocess.run, command, check=True)

    await deploy()
    async with session(port) as http:
        await asyncio.to_thread(wait_until_healthy, Address(port=port), 600)
        traffic = Traffic(http, BUSY_MODEL, max_tokens=64)
        await traffic.learn()
        _say("every variant is ready")

        flags = f"--headless -u 6 -r 6 -t 10m --stop-timeout 120 --only-summary --model {BUSY_MODEL}"
        command = [
            sys.executable,
            "-m",
            "locust",
            "-f",
            str(ROOT / "loadtest" / "locustfile.py"),
            *flags.split(),
        ]
        with subprocess.Popen(
            [*command, "--host", f"http://127.0.0.1:{port}", "Chat", "Completion"]
        ) as locust:
            try:
                async with traffic.flowing(clients=2):
                    await traffic.wait_for("gemma:replicas", 2)
                    _say("scaled up")
                    await _lose_a_node(cluster, workers, traffic, port)
                    await _change_batching(config, deploy, traffic)
            finally:
                locust.terminate()
        await traffic.wait_for("gemma:replicas", 1)
        _say("scaled down")

        old = serve_replicas(psutil.Process(), "")
        async with traffic.flowing(clients=2):
            config["applications"][0]["args"]["max_queue"] = 1000  # any change of `args` restarts everything
            await deploy()
            async with asyncio.timeout(600):
                while any(process.is_running() for process in old):
                    await asyncio.sleep(1)
        _say("redeployed under load")
        return traffic.verdict() and locust.returncode == 0


async def _lose_a_node(cluster: Cluster, workers: list[Any], traffic: Traffic, port: int) -> None:
    def family(node: Any) -> psutil.Process:
        return psutil.Process(node.all_processes["raylet"][0].process.pid)

    await asyncio.sleep(5)
    node = max(workers, key=lambda node: len(serve_replicas(family(node), f"model-{BUSY_MODEL}")))
    for process in family(node).children(recursive=True):
        process.kill()
    await asyncio.to_thread(cluster.remove_node, node, allow_graceful=False)
    await asyncio.to_thread(wait_until_healthy, Address(port=port), 600)
    await traffic.wait_for("gemma:replicas", 2)
    _say(f"lost a node and recovered; {await traffic.metric('gemma:resumes_total'):.0f} streams were resumed")


async def _change_batching(config: dict[str, Any], deploy: Any, traffic: Traffic) -> None:
    async def prompts_beyond_one_a_batch() -> float:
        before = [await traffic.metric(f"gemma:router_batch_size_{part}") for part in ("sum", "count")]
        body = {"model": traffic.model, "prompt": ["a", "b", "c"], "max_tokens": 1}
        async with traffic.http.post("/v1/completions", json=body) as response:
            response.raise_for_status()
        after = [await traffic.metric(f"gemma:router_batch_size_{part}") for part in ("sum", "count")]
        return (after[0] - before[0]) - (after[1] - before[1])

    processes = serve_replicas(psutil.Process(), "")
    traffic = Traffic(traffic.http, "gemma-3-1b-it", 1)  # an idle variant, whose counts are ours alone
    if await prompts_beyond_one_a_batch() != 2:
        raise SystemExit("three prompts did not share a batch")
    config["applications"][0]["deployments"][0]["user_config"]["batch_size"] = 1
    await deploy()
    async with asyncio.timeout(120):
        while await prompts_beyond_one_a_batch():
            await asyncio.sleep(1)
    if not all(process.is_running() for process in processes):
        raise SystemExit("changing user_config restarted a replica")
    _say("changed the batch size with no restart")


def _say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s: {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    model = parser.parse_args().model
    if (
        not (Path.home() / "ray_bootstrap_config.yaml").exists()
        or os.getenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
    ):
        parser.error("run this through `gemma-serve exec`, or Ray would contact other machines")
    cluster, folder = Cluster(), Path(tempfile.mkdtemp(prefix="gemma-", dir="/tmp"))
    print(f"Ray's logs are in {folder}")
    try:
        raise SystemExit(not asyncio.run(drill(cluster, model, folder)))
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    main()
