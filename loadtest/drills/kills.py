"""Replicas are killed under mixed traffic, and every reply must be the undisturbed one."""

import asyncio
import random
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import psutil

from deployments.router.listener import free_port
from gemma_engine.loading import fetch, open_checkpoint
from loadtest.drills.mix import BUDGET, CHAT, endless_thought, long_requests
from loadtest.drills.replies import has_thought_and_answer
from loadtest.drills.retuning import RETUNED, Config, RetunedTraffic
from loadtest.drills.running import repeating
from loadtest.drills.service import serve_replicas, service, started
from loadtest.drills.traffic import Traffic, session

KEYS = """
free name=free
few name=few max_requests=2
metered name=metered tokens_per_minute=1000
hoarder name=hoarder
"""
CLIENTS = ("free",) * 11 + ("few",) * 4 + ("metered",)  # more than one replica and the queue can hold
OWN_LIMITS = {("few", "requests under way"), ("metered", "tokens a minute"), ("hoarder", "router's memory")}
UPLOADS = 8  # of `UPLOAD_BYTES`, which is more than the router lets one key hold
UPLOAD_BYTES = 30 << 20
PAUSE_S = 20  # between two rounds of those, and between two changes of the adapter


async def kills(model: str, flags: str, count: int = 20) -> bool:
    """`count` SIGKILLs among two replicas, some in pairs, with 50 streams of mixed traffic for each.

    Meanwhile keys reach their limits, an adapter is replaced again and again, and prompts come from a store.
    """
    with tempfile.TemporaryDirectory() as folder:
        async with _shared_service(model, flags, Path(folder)) as (server, traffic):
            await traffic.learn()
            async with repeating(partial(_hoard, traffic), PAUSE_S), repeating(traffic.retune, PAUSE_S):
                is_same = await _kill_under_load(server, traffic, count, clients=len(CLIENTS))
            return await _has_used_everything(traffic) and is_same


@asynccontextmanager
async def _shared_service(
    model: str, flags: str, folder: Path
) -> AsyncIterator[tuple[psutil.Process, RetunedTraffic]]:
    base = open_checkpoint(fetch(model))
    (folder / "keys").write_text(KEYS)
    tight = "--replicas 2 --threads 1 --max-batch 8 --max-context 1024 --cache-bytes 30MiB"  # too few pages
    shared = f"--api-key-file {folder}/keys --max-queue 4 --router-bytes 512MiB"
    own = f"--name drill {tight} {shared} --prefix-store {folder} --prefix-store-bytes 2GiB {flags}"
    config = Config(["--model", model, *own.split()], base, folder)
    port = free_port()
    with started("--config", str(config.path), "--port", str(port)) as server:
        async with session(port) as http:
            http.headers["x-api-key"] = "free"
            traffic = RetunedTraffic(http, "drill", max_tokens=32, keys=CLIENTS, server=server, config=config)
            await traffic.wait_for("gemma:replicas", 2)
            await traffic.retune()
            await traffic.mix()
            if base.tokenizer.thoughts:
                traffic.mixed.append(endless_thought(traffic.body(0), base.tokenizer))
            yield server, traffic


async def _hoard(traffic: Traffic) -> None:
    """Uploads that announce a large body, and never send it. Those that are let in end with a 408."""

    async def stall() -> AsyncIterator[bytes]:
        yield b"{"
        await asyncio.Event().wait()

    async def upload() -> None:
        headers = {"x-api-key": "hoarder", "content-length": str(UPLOAD_BYTES)}
        async with traffic.http.post(CHAT, data=stall(), headers=headers) as response:
            traffic.count_refusal("hoarder", await response.text())

    await asyncio.gather(*(upload() for _ in range(UPLOADS)))


async def _has_used_everything(traffic: RetunedTraffic) -> bool:
    """Equal replies prove nothing of a feature that none of them met."""
    routes = Counter(traffic.mixed[number][0] for number in traffic.identical.elements())
    print("By route:", ", ".join(f"{count} {route}" for route, count in sorted(routes.items())))
    for (key, limit), count in sorted(traffic.refusals.items()):
        print(f"The key {key} was refused {count} times: {limit}")
    loaded = await traffic.metric("gemma:prefix_store_loaded_tokens_total")
    faults = await traffic.metric("gemma:prefix_store_faults_total")
    print(f"{loaded:.0f} tokens were loaded from the store, with {faults:.0f} faults")
    replaced = traffic.num_changes - 2  # it was added, and replaced once, before the load
    differing = {number for number, reply in enumerate(traffic.expected) if reply != traffic.other[number]}
    print(f"The adapter was replaced {replaced} times under load, which changes {len(differing)} replies")
    tuned = {number for number, (_, body) in enumerate(traffic.mixed) if body["model"] == RETUNED}
    thoughts = [traffic.expected[n] for n, (_, body) in enumerate(traffic.mixed) if BUDGET in body]
    refused = {(key, limit) for key, limit in traffic.refusals if limit != "full queue"}
    checks = {
        "every request was answered under load": len(traffic.identical) == len(traffic.mixed),
        "each key met its own limit, and no other's": refused == OWN_LIMITS,
        "the queue was full": any(limit == "full queue" for _, limit in traffic.refusals),
        "prompts came from the store, with no fault": loaded and not faults,
        "the adapter was replaced under load": replaced,
        "that changed its own replies, and no others": differing and differing <= tuned,
        "the budget closed a thought": all(map(has_thought_and_answer, thoughts)),
    }
    for claim, is_so in checks.items():
        if not is_so:
            print(f"It is not so that {claim}.")
    return all(checks.values())


async def store(model: str, flags: str, count: int = 20) -> bool:
    """`count` SIGKILLs under long prompts that are always new. Each waits for a write to the prefix store."""
    tight = "--replicas 2 --threads 1 --max-batch 8 --max-context 2048 --cache-bytes 120MiB"
    with tempfile.TemporaryDirectory() as folder:
        own = f"{tight} --prefix-store {folder} --prefix-store-bytes 2GiB {flags}"
        async with service(model, own, max_tokens=32) as (server, traffic):
            await traffic.wait_for("gemma:replicas", 2)
            await traffic.mix()
            traffic.mixed += long_requests(traffic.body(0))
            traffic.is_cold = True
            cut_short: set[Path] = set()

            async def during_a_write(victim: psutil.Process) -> None:
                cut_short.update(await asyncio.to_thread(_freeze_while_writing, victim))

            await traffic.learn()
            is_same = await _kill_under_load(server, traffic, count, clients=12, before_kill=during_a_write)
            loaded = await traffic.metric("gemma:prefix_store_loaded_tokens_total")
            faults = await traffic.metric("gemma:prefix_store_faults_total")
            print(
                f"{len(cut_short)} kills cut a write short. {loaded:.0f} tokens loaded, {faults:.0f} faults"
            )
            resumed = await traffic.metric("gemma:recomputed_tokens_count")
            within = {
                n: await traffic.metric("gemma:recomputed_tokens_bucket", le=f"{n}.0")
                for n in (256, 512, 1024)
            }
            print(f"{resumed:.0f} sequences went on. By the most tokens that they computed again: {within}")
            return is_same and bool(cut_short and loaded) and not faults and within[1024] == resumed


def _freeze_while_writing(victim: psutil.Process, seconds: float = 30) -> set[Path]:
    """Gives the files that it has not finished, or none if it wrote nothing in time."""

    def unfinished() -> set[Path]:
        return {Path(file.path) for file in victim.open_files() if file.path.endswith(".unfinished")}

    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if unfinished():
            victim.suspend()
            if files := unfinished():
                return files
            victim.resume()
        time.sleep(0.002)
    return set()


async def _kill_under_load(
    server: psutil.Process,
    traffic: Traffic,
    count: int,
    clients: int,
    before_kill: Callable[[psutil.Process], Awaitable[None]] | None = None,
) -> bool:
    chance = random.Random(0)
    killed = 0
    async with asyncio.timeout(180 * count), traffic.flowing(clients), traffic.watching_counters():
        while killed < count or traffic.identical.total() + len(traffic.faults) < 50 * count:
            victims = chance.sample(serve_replicas(server, "model-"), chance.choice([1, 1, 2]))
            for victim in victims:
                await asyncio.sleep(chance.uniform(0.2, 3))
                if before_kill:
                    await before_kill(victim)
                victim.kill()
            killed += len(victims)
            await asyncio.sleep(3)  # for the router to notice
            await traffic.wait_for("gemma:replicas", 2)
            await asyncio.sleep(chance.uniform(0, 20))
    resumes = await traffic.metric("gemma:resumes_total")
    preemptions = await traffic.metric("vllm:num_preemptions_total")
    print(f"{killed} kills, {resumes:.0f} sequences resumed, {preemptions:.0f} preempted")
    return traffic.verdict() and resumes > 0
