"""Under locust: add a model, replace an adapter, replace a model, remove one, and try broken configs.

    python -m loadtest.drills.changes HuggingFaceTB/SmolLM2-135M-Instruct [--cluster]

Without --cluster, `gemma-serve serve` is sent SIGHUP. With it, the hosts of the cluster drill run
`serve deploy`, which needs root and nftables.
"""

import argparse
import asyncio
import signal
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import yaml

from deployments.router.listener import free_port
from gemma_engine.loading import fetch, open_checkpoint
from loadtest.drills.adapters import write_adapter
from loadtest.drills.hosts import enter_private_network
from loadtest.drills.ray_cluster import Cluster, run_on_cluster
from loadtest.drills.running import LONGEST_S, locust, say
from loadtest.drills.service import config_of, serve_replicas, started
from loadtest.drills.traffic import Traffic, session

Models = dict[str, dict[str, Any]]  # by name

CLUSTER_PORT = 8000
SHORT_TOKENS = 24
LONG_TOKENS = 900
PATIENCE_S = 240
SMALL = {"precision": "q8", "threads": 1, "max_batch": 8, "max_context": 1024, "speculation": False}


@dataclass
class Operator:
    """All that differs between one machine and a cluster."""

    urls: list[tuple[str, int]]
    files: dict[str, str]  # the places of "model", and of the adapters "first", "second" and "damaged"
    deploy: Callable[[Models], Awaitable[object]]
    complaints: Callable[[], Awaitable[str]]
    replicas: Callable[[str], list[psutil.Process]]


def first_models(files: dict[str, str]) -> Models:
    model = SMALL | {"model": files["model"]}
    return {"stays": model | {"adapters": {"tuned": files["first"]}}, "swapped": model, "goes": model}


class Drill:
    def __init__(self, operator: Operator, http: aiohttp.ClientSession) -> None:
        self._operator = operator
        self._http = http
        self._models = first_models(operator.files)
        self._faults: list[str] = []

    async def run(self, other_http: aiohttp.ClientSession) -> bool:
        files = self._operator.files
        stays = Traffic(other_http, "stays", SHORT_TOKENS)
        await stays.learn()
        await self._cached_tokens()
        processes = self._operator.replicas("model-stays") + self._operator.replicas("Router")
        host, port = self._operator.urls[0]
        async with locust(f"http://{host}:{port}", "stays", users=3) as users, stays.flowing(clients=1):
            await self._add()
            tuned = self._models["stays"] | {"adapters": {"tuned": files["second"]}}
            await self._replace("tuned", {"stays": tuned})
            await self._replace("swapped", {"swapped": self._models["swapped"] | {"precision": "bf16"}})
            await self._remove("goes")
            for cause, changes in {
                "treads": {"added": self._models["added"] | {"treads": 2}},
                "NaN": {"stays": tuned | {"adapters": {"tuned": files["damaged"]}}},
                "does not exist": {"added": self._models["added"] | {"model": "/no/such/model"}},
                "GiB": {"huge": {"model": "random:27b", "replicas": 64, "threads": 1}},
            }.items():
                await self._try_broken(cause, changes)
        if set(processes) != set(self._operator.replicas("model-stays") + self._operator.replicas("Router")):
            self._faults.append("a router, or the replica of the model that stays, was restarted")
        if not await self._cached_tokens():
            self._faults.append("the model that stays has lost its cache")
        stays.faults += self._faults
        return stays.verdict() and users.returncode == 0

    async def _add(self) -> None:
        began = await self._change({"added": self._models["goes"]})
        await _until(lambda: self._is_listed("added"))
        self._expect(
            await self._short("added").read(0) == await self._short("stays").read(0), "added differs"
        )
        say(f"added a model in {time.monotonic() - began:.0f} s")

    async def _replace(self, name: str, changes: Models) -> None:
        """Each reply is the old model's or the new one's, and one that began before the switch is the old."""
        long = replace(self._short(name), max_tokens=LONG_TOKENS)
        expected = await long.read(0)
        texts = [await self._short(name).read(0)]
        began = await self._change(changes)
        streams: dict[asyncio.Task[str], int] = {}  # each with the number of short replies before it
        async with asyncio.timeout(PATIENCE_S):
            while texts[-1] == texts[0]:
                if len(texts) % 5 == 1 and sum(not stream.done() for stream in streams) < 3:
                    streams[asyncio.create_task(long.read(0))] = len(texts)
                    await asyncio.sleep(0.5)
                texts.append(await self._short(name).read(0))
        seconds = time.monotonic() - began
        begun = [stream for stream, number in streams.items() if number < len(texts) - 1]
        num_across = sum(not stream.done() for stream in begun)
        self._expect(texts[-1] == await self._short(name).read(0), f"{name} gave {texts[-1][:300]}")
        self._expect(set(await asyncio.gather(*begun)) <= {expected}, f"a stream of {name} changed")
        either = {expected, await long.read(0)}
        self._expect(set(await asyncio.gather(*streams)) <= either, f"a stream of {name} is neither")
        say(f"replaced {name} in {seconds:.0f} s, with {num_across} long streams open across the switch")

    async def _remove(self, name: str) -> None:
        long = replace(self._short(name), max_tokens=LONG_TOKENS)
        expected = await long.read(0)
        stream = asyncio.create_task(long.read(0))
        del self._models[name]
        await self._change({})
        await _until(lambda: self._is_listed(name, False))
        across = not stream.done()
        self._expect(await stream == expected, f"a stream of {name} changed")
        async with asyncio.timeout(PATIENCE_S):
            while self._operator.replicas(f"model-{name}"):
                await asyncio.sleep(0.5)
        say(f"removed {name}; a long stream that {'outlasted' if across else 'preceded'} that kept its text")

    async def _try_broken(self, cause: str, changes: Models) -> None:
        async def is_refused() -> bool:
            return cause in await self._operator.complaints()

        names = ("tuned", "added")
        before = [await self._short(name).read(0) for name in names]
        began = time.monotonic()
        await self._operator.deploy(self._models | changes)
        await _until(is_refused)
        seconds = time.monotonic() - began
        self._expect(
            [await self._short(name).read(0) for name in names] == before, f"{cause} changed a reply"
        )
        say(f"a config was refused in {seconds:.0f} s, for a cause with {cause!r} in it")

    async def _change(self, changes: Models) -> float:
        began = time.monotonic()
        self._models |= changes
        await self._operator.deploy(self._models)
        return began

    async def _is_listed(self, name: str, is_wanted: bool = True) -> bool:
        async with self._http.get(f"/v1/models/{name}") as response:
            return response.ok == is_wanted

    async def _cached_tokens(self) -> int:
        body = {"model": "stays", "prompt": "A long prompt. " * 200, "max_tokens": 1}
        async with self._http.post("/v1/completions", json=body, raise_for_status=True) as response:
            return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

    def _short(self, name: str) -> Traffic:
        return Traffic(self._http, name, SHORT_TOKENS)

    def _expect(self, is_so: bool, fault: str) -> None:
        if not is_so:
            self._faults.append(fault)


async def _until(condition: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(PATIENCE_S):
        while not await condition():
            await asyncio.sleep(0.5)


async def _run(operator: Operator) -> bool:
    async def is_healthy(http: aiohttp.ClientSession) -> bool:
        with suppress(aiohttp.ClientError):
            async with http.get("/health") as response:
                return response.ok
        return False

    (host, port), (other_host, other_port) = operator.urls[0], operator.urls[-1]
    async with session(port, host) as http, session(other_port, other_host) as other_http:
        for each in (http, other_http):
            await _until(partial(is_healthy, each))
        say("ready")
        return await Drill(operator, http).run(other_http)


def _config(models: Models, **settings: object) -> dict[str, Any]:
    return config_of(settings | {"models": [model | {"name": name} for name, model in models.items()]})


def _write_files(model: str, folder: Path) -> dict[str, str]:
    base = open_checkpoint(model)
    sizes = {"first": 0.02, "second": 0.02, "damaged": float("nan")}
    adapters = {
        name: write_adapter(folder / name, base, seed, size)
        for seed, (name, size) in enumerate(sizes.items())
    }
    return {"model": model} | {name: str(path) for name, path in adapters.items()}


def on_this_machine(files: dict[str, str], config: Path) -> bool:
    port = free_port()
    log: list[str] = []

    async def deploy(models: Models) -> None:
        log.clear()
        config.write_text(yaml.safe_dump(_config(models)))
        server.send_signal(signal.SIGHUP)

    async def complaints() -> str:
        return "".join(line for line in log if "are refused" in line)

    config.write_text(yaml.safe_dump(_config(first_models(files))))
    with started("--config", str(config), "--port", str(port), log=log) as server:
        operator = Operator([("127.0.0.1", port)], files, deploy, complaints, partial(serve_replicas, server))
        return asyncio.run(asyncio.wait_for(_run(operator), LONGEST_S))


async def on_cluster(files: dict[str, str], cluster: Cluster) -> bool:
    async def deploy(models: Models) -> None:
        everywhere = {
            "proxy_location": "EveryNode",
            "http_options": {"host": "0.0.0.0", "port": CLUSTER_PORT},
        }
        await cluster.deploy(everywhere | _config(models, routers=3, spread_routers=True, no_auth=True))

    async def complaints() -> str:
        applications = yaml.safe_load(await cluster.head.output_of("exec --multi-node serve status"))[
            "applications"
        ]
        return str([each for each in applications.values() if each["status"] == "DEPLOY_FAILED"])

    files = {name: str(cluster.give_workers(Path(path))) for name, path in files.items()}
    await cluster.start()
    await deploy(first_models(files))
    urls = [(host.address, CLUSTER_PORT) for host in cluster.hosts]
    return await _run(Operator(urls, files, deploy, complaints, cluster.replicas))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cluster", action="store_true")
    args = parser.parse_args()
    model = fetch(args.model)
    if args.cluster:
        enter_private_network("-m", "loadtest.drills.changes", model, "--cluster")
    with tempfile.TemporaryDirectory() as folder:
        files = _write_files(model, Path(folder))
        if args.cluster:
            has_passed = run_on_cluster(partial(on_cluster, files), LONGEST_S)
        else:
            has_passed = on_this_machine(files, Path(folder, "config.yaml"))
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
