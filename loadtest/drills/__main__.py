"""python -m loadtest.drills {kills,store,overload,soak} MODEL. It exits with 1 if the service misbehaves."""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import psutil

from loadtest.drills.mix import long_requests
from loadtest.drills.service import serve_replicas, service
from loadtest.drills.traffic import Traffic


async def kills(model: str, flags: str, count: int = 20) -> bool:
    """`count` SIGKILLs among two replicas, some in pairs, with 50 streams of mixed traffic for each."""
    tight = "--replicas 2 --threads 1 --max-batch 8 --max-context 1024 --cache-bytes 30MiB"  # too few pages
    async with service(model, f"{tight} {flags}", max_tokens=32) as (server, traffic):
        await traffic.wait_for("gemma:replicas", 2)
        await traffic.mix()
        return await _kill_under_load(server, traffic, count, lambda _: asyncio.sleep(0))


async def store(model: str, flags: str, count: int = 20) -> bool:
    """As `kills`, with a prefix store and long prompts that are always new. Each kill waits for a write."""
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

            is_same = await _kill_under_load(server, traffic, count, during_a_write)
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
    before_kill: Callable[[psutil.Process], Awaitable[None]],
) -> bool:
    chance = random.Random(0)
    killed = 0
    await traffic.learn()
    async with asyncio.timeout(180 * count), traffic.flowing(clients=12), traffic.watching_counters():
        while killed < count or traffic.identical + len(traffic.faults) < 50 * count:
            victims = chance.sample(serve_replicas(server, "model-"), chance.choice([1, 1, 2]))
            for victim in victims:
                await asyncio.sleep(chance.uniform(0.2, 3))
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


async def overload(model: str, flags: str, count: int = 160) -> bool:
    """`count` simultaneous requests for eight places and a queue of eight."""
    async with service(model, f"--max-batch 8 --max-queue 8 {flags}", max_tokens=64) as (_, traffic):

        async def timed(method: str, route: str, body: object = None) -> tuple[int, float]:
            start = time.perf_counter()
            async with traffic.http.request(method, route, json=body) as response:
                await response.read()
                return response.status, time.perf_counter() - start

        burst = asyncio.gather(*(timed("POST", "/v1/completions", traffic.body(n)) for n in range(count)))
        probes = []
        while not burst.done():
            probes.append(await timed("GET", "/health"))
            await asyncio.sleep(0.1)
        answers = await burst
        served, refused = ([seconds for got, seconds in answers if got == status] for status in (200, 429))
        print(f"{len(served)} served; {len(refused)} refused, the last after {max(refused, default=0):.2f} s")
        print(
            f"/health answered {len(probes)} times, at worst in {max(seconds for _, seconds in probes):.2f} s"
        )
        healthy = all(status == 200 for status, _ in probes)
        return len(served) >= 16 and len(served) + len(refused) == count and max(refused) < 5 and healthy


async def soak(model: str, flags: str, count: int = 20) -> bool:
    """`count` minutes of streams, half of whose clients hang up."""
    async with service(model, flags, max_tokens=48) as (server, traffic):
        await traffic.learn()
        sizes = []
        async with traffic.flowing(clients=12, leaving=0.5):
            for minute in range(1, count + 1):
                await asyncio.sleep(60)
                sizes.append(_mebibytes(server))
                print(f"minute {minute}: {sizes[-1]:.0f} MiB, {traffic.identical} streams", flush=True)
        await traffic.wait_for("vllm:kv_cache_usage_perc", 0, seconds=10)
        growth = sizes[-1] / sizes[count // 4] - 1
        print(f"Every page is free. Memory changed by {growth:.1%} after the first quarter.")
        return traffic.verdict() and growth < 0.02


def _mebibytes(server: psutil.Process) -> float:
    """Resident, less what is mapped from files, whose share changes as other programs come and go."""
    sizes = [process.memory_info() for process in server.children(recursive=True)]
    return sum(size.rss - size.shared for size in sizes) / 2**20


def main() -> None:
    drills = {drill.__name__: drill for drill in (kills, store, overload, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "drill", choices=drills, help=" ".join(f"{name}: {d.__doc__}" for name, d in drills.items())
    )
    parser.add_argument("model")
    parser.add_argument("count", type=int, nargs="?")
    parser.add_argument("--flags", default="", help="more of `gemma-serve serve`, as one argument")
    args = parser.parse_args()
    counts = [args.count] if args.count else []
    raise SystemExit(not asyncio.run(drills[args.drill](args.model, args.flags, *counts)))


if __name__ == "__main__":
    main()
