"""Three models on demand with memory for one, and then the time to a first token from asleep.

    python -m loadtest.drills.demand A.gguf B.gguf C.gguf --leave 4.3GiB --llama-server PATH

The drill fills this machine's memory, all but what it is told to leave, while the three take turns. It then
times the first of them, in turns with a llama-server that is started on the same file.
"""

import argparse
import asyncio
import mmap
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import aiohttp
import psutil

from deployments.router.listener import free_port
from gemma_engine.system.memory import available_memory
from gemma_engine.system.topology import usable_cores
from loadtest.drills.replies import FAILED
from loadtest.drills.running import LONGEST_S, repeating, say, until
from loadtest.drills.service import serve_replicas, started
from loadtest.drills.traffic import Traffic, session
from serve_app.cli.flags import size

NAMES = "a", "b", "c"
TOKENS = 32
ROUNDS = 3
TIMINGS = 7
CONTEXT = 4096


@contextmanager
def leaving_only(memory: int) -> Iterator[None]:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    with mmap.mmap(-1, max(1, available_memory() - memory), flags=flags):
        yield


async def take_turns(server: psutil.Process, port: int) -> bool:
    """One client asks each in turn. Then three clients do, all at once, and each starts at another."""
    most_replicas = 0

    async def look() -> None:
        nonlocal most_replicas
        most_replicas = max(most_replicas, len(serve_replicas(server, "model-")))
        async with http.get("/health") as response:
            if not response.ok:
                models[0].faults.append(f"/health gave {response.status}")

    async def client(first: int) -> None:
        for model in (models * (ROUNDS + 1))[first : first + ROUNDS * len(models)]:
            model.check(0, await model.read(0))

    async with session(port) as http, repeating(look, pause_s=0.5):
        models = [Traffic(http, name, TOKENS) for name in NAMES]
        for model in models:
            model.expected = [await model.read(0)]
            model.faults += [text for text in model.expected if text.startswith(FAILED)]
        seconds = [await _first_token_s(http, name) for name in NAMES * ROUNDS]
        say(f"first token, when another model must make room: {_spread(seconds)}")
        await asyncio.gather(*map(client, range(len(models))))
    say(f"at most {most_replicas} of the three had a replica at once")
    verdicts = [model.verdict() for model in models]
    return all(verdicts) and most_replicas < len(models)


async def time_wakes(server: psutil.Process, port: int, llama_command: list[str]) -> None:
    ours = []
    theirs = []
    async with session(port) as http:
        for _ in range(1 + TIMINGS):  # the first of each reads its files from the disk
            ours.append(await _first_token_s(http, NAMES[0]))
            await until(lambda: not serve_replicas(server, "model-"))
            await asyncio.sleep(2)
            theirs.append(await _start_llama_server_s(llama_command))
    say(f"first token from asleep: {_spread(ours[1:])}")
    say(f"llama-server, from its start: {_spread(theirs[1:])}")


async def _start_llama_server_s(command: list[str]) -> float:
    port = free_port()
    began = time.perf_counter()
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            async with session(port) as http:
                while server.poll() is None:
                    with suppress(aiohttp.ClientError):
                        await _first_token_s(http, NAMES[0])
                        return time.perf_counter() - began
                    await asyncio.sleep(0.01)
            raise SystemExit("llama-server did not start")
        finally:
            server.terminate()


async def _first_token_s(http: aiohttp.ClientSession, model: str) -> float:
    began = time.perf_counter()
    body = {"model": model, "prompt": "The sky is", "max_tokens": 1}
    async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - began


def _spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs=len(NAMES))
    parser.add_argument("--leave", type=size, required=True, help="enough memory for a service of one")
    parser.add_argument("--llama-server", required=True)
    args = parser.parse_args()
    port = free_port()
    common = "--on-demand", "--max-context", str(CONTEXT), "--port", str(port)
    named = [("--model", model, "--name", name) for model, name in zip(args.models, NAMES, strict=True)]

    with leaving_only(args.leave), started(*(flag for flags in named for flag in flags), *common) as server:
        has_passed = asyncio.run(asyncio.wait_for(take_turns(server, port), LONGEST_S))
    llama_command = [args.llama_server, "--model", args.models[0], "--ctx-size", str(CONTEXT), "--offline"]
    llama_command += ["--threads", str(usable_cores()), "--no-ui"]
    with started(*named[0], *common, "--idle-s", "1") as server:
        asyncio.run(asyncio.wait_for(time_wakes(server, port, llama_command), LONGEST_S))
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
