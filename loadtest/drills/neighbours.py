"""One key sends all that is careless, while another's short chats are timed and the memory is watched.

    python -m loadtest.drills.neighbours MODEL [SECONDS]

The model must take images and tools. The drill should have its machine to itself.
"""

import argparse
import asyncio
import multiprocessing
import random
import re
import tempfile
import time
from contextlib import suppress
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil

from deployments.settings import ModelSettings
from deployments.sizing import RAY_BYTES, router_bytes
from gemma_engine.loading import fetch, open_checkpoint
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.system.memory import available_memory
from loadtest.drills.careless import CHAT, Careless
from loadtest.drills.service import is_replica, service

CALM = {"x-api-key": "calm-key"}
KEYS = "calm-key name=calm\ncareless-key name=careless\n"
ALLOWED_S = 1.0  # besides two full steps
PAUSE_S = 0.2  # between two short chats


class Chat(NamedTuple):
    first_token_s: float
    text: str  # or why it failed


async def short_chat(http: aiohttp.ClientSession, number: int) -> Chat:
    """Nothing of it is cached, and its reply depends on its number alone."""
    body = {
        "messages": [{"role": "user", "content": f"Say hello to guest {number % 8}."}],
        "max_tokens": 8,
        "seed": number % 8,
        "logprobs": True,
        "stream": True,
        "cache_salt": str(random.random()),
    }
    started = time.perf_counter()
    async with http.post(CHAT, json=body, headers=CALM) as response:
        first = await response.content.readuntil(b"data: ")
        first_token_s = time.perf_counter() - started
        events = (first + await response.read()).decode()
    if not events.endswith("[DONE]\n\n"):
        return Chat(first_token_s, f"failed with {response.status}: {events[-300:]}")
    return Chat(first_token_s, " ".join(re.findall(r'"logprob":([^,]+)', events)))


async def chats_for(http: aiohttp.ClientSession, seconds: float) -> list[Chat]:
    chats: list[Chat] = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or len(chats) < 8:
        chats.append(await short_chat(http, len(chats)))
        await asyncio.sleep(PAUSE_S)
    return chats


async def full_step_s(http: aiohttp.ClientSession, step_tokens: int) -> float:
    """On the idle service, at the start of a context, where a step is quickest."""
    times = []
    for token in range(10, 15):
        body = {"prompt": [token] * 4 * step_tokens, "max_tokens": 1}
        started = time.perf_counter()
        async with http.post("/v1/completions", json=body, headers=CALM, raise_for_status=True) as response:
            await response.read()
        times.append((time.perf_counter() - started) / 4)
    return min(times)


def be_careless(port: int, context: int, seconds: float, has_begun: Event) -> None:
    """In a process of its own, so that its work is not in the other client's times."""
    careless = Careless(port, "careless-key", context)
    has_begun.set()
    with suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(careless.run(), seconds))
    for name, outcomes in careless.outcomes.items():
        print(f"  {name}: {', '.join(f'{count} x {each}' for each, count in outcomes.items())}", flush=True)


def status_bytes(process: psutil.Process, name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def check_memory(router: psutil.Process, idle: int, replicas: list[psutil.Process], plan: int) -> bool:
    """By the kernel's own record of each process's peak. `plan` is a replica's."""
    limits = [("the router's growth", status_bytes(router, "VmHWM") - idle, router_bytes(available_memory()))]
    limits.append(("the idle router", idle, RAY_BYTES))
    limits += [("a replica", status_bytes(replica, "VmHWM"), plan) for replica in replicas]
    for name, peak, limit in limits:
        print(f"Memory of {name}: {peak >> 20} MiB, of {limit >> 20} planned")
    return all(peak <= limit for _, peak, limit in limits)


async def drill(model: str, seconds: float, keys: Path) -> bool:
    # Spare pages come on top of a plan, and are taken only while the machine has memory free.
    settings = ModelSettings(model=model, prefix_cache_tokens=32_768)
    flags = f"--api-key-file {keys} --prefix-cache-tokens {settings.prefix_cache_tokens}"
    plan = plan_memory(open_checkpoint(fetch(model)), settings.engine_options)
    async with service(model, flags, max_tokens=8) as (server, traffic):
        http = traffic.http
        family = server.children(recursive=True)
        (router,) = (process for process in family if is_replica(process, "Router"))
        replicas = [process for process in family if is_replica(process, "model-")]
        step_s = await full_step_s(http, plan.step_tokens)
        calm = await chats_for(http, 10)
        idle = status_bytes(router, "VmRSS")

        processes = multiprocessing.get_context("spawn")
        has_begun = processes.Event()
        careless = processes.Process(
            target=be_careless, args=(traffic.port, plan.context, seconds, has_begun)
        )
        careless.start()
        await asyncio.to_thread(has_begun.wait, 300)
        crowded = await chats_for(http, seconds)
        await asyncio.to_thread(careless.join)
        fits = check_memory(router, idle, replicas, plan.total_bytes)

    faults = [chat.text for number, chat in enumerate(crowded) if chat.text != calm[number % 8].text]
    faults += [chat.text for chat in calm if chat.text.startswith("failed")]
    undisturbed = float(np.median([chat.first_token_s for chat in calm]))
    allowed = undisturbed + 2 * step_s + ALLOWED_S
    median, p99, worst = np.percentile(
        [chat.first_token_s for chat in crowded], (50, 99, 100), method="higher"
    )
    print(f"{len(crowded)} short chats, of which {len(faults)} failed or changed", *faults[:3], sep="\n")
    print(f"Undisturbed, a first token takes {undisturbed:.3f} s, and a full step {step_s:.3f} s.")
    print(f"Beside the careless key: median {median:.3f} s, 99% within {p99:.3f} s, at worst {worst:.3f} s.")
    print(f"99% may take {allowed:.3f} s.")
    return fits and not faults and p99 <= allowed and careless.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("seconds", type=float, nargs="?", default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys")
        keys.write_text(KEYS)
        raise SystemExit(not asyncio.run(drill(args.model, args.seconds, keys)))


if __name__ == "__main__":
    main()
