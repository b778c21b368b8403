"""How long streams wait for tokens while a long prompt is read.

python -m loadtest.bench.gaps MODEL "--precision q8 --threads 1"
"""

import argparse
import asyncio
import json
import random
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

from loadtest.drills.service import service

STREAMS: dict[str, dict[str, Any]] = {"plain": {}, "n: 2": {"n": 2}, "flex": {"service_tier": "flex"}}


async def measure(model: str, flags: str, prompt_tokens: int) -> None:
    arrivals: dict[str, list[float]] = defaultdict(list)
    async with service(model, flags, max_tokens=4000) as (_, traffic):

        async def listen(name: str) -> None:
            body = traffic.body(0) | STREAMS[name] | {"stream": True}
            async with traffic.http.post("/v1/completions", json=body, raise_for_status=True) as response:
                async for line in response.content:
                    for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else ():
                        arrivals[f"{name}, choice {choice['index']}"].append(time.monotonic())
            raise RuntimeError(f"the stream {name!r} ended before the prompt, which would look like a gap")

        async def read_prompt() -> tuple[float, float]:
            body = {"prompt": random.choices(range(1000, 30_000), k=prompt_tokens), "max_tokens": 1}
            start = time.monotonic()
            async with traffic.http.post("/v1/completions", json=body, raise_for_status=True):
                return start, time.monotonic()

        start, end = await read_prompt()
        print(f"The prompt alone: {end - start:.1f} s")
        async with asyncio.TaskGroup() as group:
            listeners = [group.create_task(listen(name)) for name in STREAMS]
            await asyncio.sleep(2)
            start, end = await read_prompt()
            for listener in listeners:
                listener.cancel()
    print(f"Beside the streams: {end - start:.1f} s")
    for name, times in sorted(arrivals.items()):
        gaps = sorted(b - a for a, b in pairwise([start, *(t for t in times if start < t < end), end]))
        print(f"{name}: a gap of {gaps[len(gaps) // 2]:.2f} s at the median, and {gaps[-1]:.2f} s at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="?", default="", help="of `gemma-serve serve`")
    parser.add_argument("--prompt-tokens", type=int, default=6000)
    args = parser.parse_args()
    asyncio.run(measure(args.model, args.flags, args.prompt_tokens))


if __name__ == "__main__":
    main()
