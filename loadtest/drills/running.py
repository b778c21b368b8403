"""What the long drills do all the time: keep a load on, wait, and say how far they are."""

import asyncio
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
LONGEST_S = 1800
_STARTED = time.monotonic()


@asynccontextmanager
async def locust(url: str, model: str, users: int) -> AsyncIterator[subprocess.Popen[bytes]]:
    """Its exit status is then 0 if no request failed."""
    flags = f"--headless -u {users} -r {users} -t {LONGEST_S}s --stop-timeout 120 --only-summary"
    flags += f" --model {model} --host {url} Chat Completion"
    command = [sys.executable, "-m", "locust", "-f", str(ROOT / "loadtest" / "locustfile.py"), *flags.split()]
    process = subprocess.Popen(command)
    try:
        yield process
    finally:
        process.terminate()
        await asyncio.to_thread(process.wait)


@asynccontextmanager
async def repeating(work: Callable[[], Awaitable[None]], pause_s: float) -> AsyncIterator[None]:
    """Leaving it stops the work wherever it is."""

    async def repeat() -> None:
        while True:
            await work()
            await asyncio.sleep(pause_s)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(repeat())
        yield
        task.cancel()


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.5)


def say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED:4.0f} s: {text}", flush=True)
