"""The time to the first token for a new picture, and how long a stream beside it waits.

python -m loadtest.bench.images MODEL.gguf --mmproj FILE --llama-server PATH
python -m loadtest.bench.images random:4b
"""

import argparse
import base64
import io
import json
import random
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from threading import Event

from PIL import Image

from gemma_engine.system.topology import usable_cores
from gemma_engine.types import EngineOptions
from loadtest import SERVE
from loadtest.bench.client import call
from loadtest.race.contenders import LLAMA, OURS, Launch, started

SIZE = 1024, 768
QUESTION = "What is in this picture?"


def launches(model: str, mmproj: str | None, llama_server: str | None) -> list[Launch]:
    files = ("--model", model, *(("--mmproj", mmproj) if mmproj else ()))
    found = [Launch(OURS, (*SERVE, *files))]
    if llama_server:  # which is a fifth slower without flash attention
        options = "--threads", str(usable_cores()), "--flash-attn", "on", "--no-ui", "--offline"
        found.append(Launch(LLAMA, (llama_server, *files, *options)))
    return found


def noise() -> str:
    Image.frombytes("RGB", SIZE, random.randbytes(3 * SIZE[0] * SIZE[1])).save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def ask(url: str, picture: str, question: str = QUESTION) -> tuple[int, float]:
    """The prompt's tokens, and the seconds."""
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    reply, seconds = call(f"{url}/v1/chat/completions", body)
    return reply["usage"]["prompt_tokens"], seconds


def arrivals(url: str, is_flowing: Event, is_over: Event) -> list[float]:
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
    times = []
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        for _ in (line for line in response if line.startswith(b"data: {")):
            times.append(time.monotonic())
            is_flowing.set()
            if is_over.is_set():
                break
    return times


def beside_a_stream(url: str) -> None:
    prompts = (random.choices(range(1000, 30_000), k=EngineOptions().step_size) for _ in range(3))
    step = median(call(f"{url}/v1/completions", {"prompt": each[1:], "max_tokens": 1})[1] for each in prompts)
    picture = noise()
    is_flowing = Event()
    is_over = Event()
    with ThreadPoolExecutor(1) as thread:
        times = thread.submit(arrivals, url, is_flowing, is_over)
        is_flowing.wait(60)
        _, seconds = ask(url, picture)
        is_over.set()
    gaps = [after - before for before, after in pairwise(times.result())]
    print(f"Beside a stream: {seconds:.1f} s. A full prompt step takes {step:.2f} s.")
    print(f"The stream's gaps: {median(gaps):.2f} s at the median, and {max(gaps) / step:.2f} steps at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--mmproj", metavar="FILE")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    seconds = defaultdict(list)
    tokens = {}
    logs = Path(mkdtemp())
    for launch in launches(args.model, args.mmproj, args.llama_server) * args.rounds:
        with started(launch, logs) as running:
            tokens[launch.contender], took = ask(running.url, picture := noise())
            seconds[launch.contender].append(took)
            if launch.contender == OURS and len(seconds[OURS]) == args.rounds:
                print(f"A second question: {ask(running.url, picture, 'And what else?')[1]:.2f} s")
                beside_a_stream(running.url)
    for contender, each in seconds.items():
        ratio = median(each) / median(seconds[OURS])
        print(f"{contender}: {median(each):.1f} s ({ratio:.2f}x) for {tokens[contender]} tokens")


if __name__ == "__main__":
    main()
