"""python -m loadtest.drills {kills,store,overload,soak} MODEL. It exits with 1 if the service misbehaves."""

import argparse
import asyncio
import time

import psutil

from loadtest.drills.kills import kills, store
from loadtest.drills.service import service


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
        last_refusal_s = max(refused, default=0)
        slowest_probe_s = max(seconds for _, seconds in probes)
        print(f"{len(served)} served; {len(refused)} refused, the last after {last_refusal_s:.2f} s")
        print(f"/health answered {len(probes)} times, at worst in {slowest_probe_s:.2f} s")
        is_healthy = all(status == 200 for status, _ in probes)
        has_answered_all = len(served) + len(refused) == count
        return len(served) >= 16 and has_answered_all and 0 < last_refusal_s < 5 and is_healthy


async def soak(model: str, flags: str, count: int = 20) -> bool:
    """`count` minutes of streams, half of whose clients hang up."""
    async with service(model, flags, max_tokens=48) as (server, traffic):
        await traffic.learn()
        sizes = []
        async with traffic.flowing(clients=12, leaving=0.5):
            for minute in range(1, count + 1):
                await asyncio.sleep(60)
                sizes.append(_mebibytes(server))
                print(
                    f"minute {minute}: {sizes[-1]:.0f} MiB, {traffic.identical.total()} streams", flush=True
                )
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
