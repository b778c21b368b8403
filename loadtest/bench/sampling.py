"""What each way of sampling costs 16 streams, beyond the whole head that it needs."""

import argparse
import time
from statistics import median
from typing import Any

from gemma_engine import Engine
from gemma_engine.types import Penalties, Request, Sampling

STREAMS = 16
PROMPT_TOKENS = 32
STEPS = 8
TOP_K = Sampling(top_k=64, top_p=0.95)
SETTINGS: dict[str, dict[str, Any]] = {
    "top-k": {},
    "frequency penalty": {"penalties": Penalties(frequency=0.5)},
    "logit bias": {"logit_bias": ((400, 2.0), (500, -2.0))},
    "min_tokens": {"min_tokens": STEPS + 1, "ignore_eos": False},
    "logprobs": {"logprobs": 5},
    "no filter": {"sampling": Sampling()},
    "top-p without top-k": {"sampling": Sampling(top_p=0.95)},
    "min-p without top-k": {"sampling": Sampling(min_p=0.05)},
}


def step_seconds(engine: Engine, settings: dict[str, Any]) -> float:
    fields: dict[str, Any] = {"sampling": TOP_K, "ignore_eos": True} | settings
    for row in range(STREAMS):
        prompt = tuple(range(1000 * row + 1000, 1000 * row + 1000 + PROMPT_TOKENS))
        engine.add(Request(str(row), prompt, STEPS + 3, **fields))
    engine.step()
    start = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    seconds = (time.perf_counter() - start) / STEPS
    for row in range(STREAMS):
        engine.abort(str(row))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    engine = Engine.load(
        args.model, screened_head=False, speculation=False, step_tokens=STREAMS * PROMPT_TOKENS
    )
    rounds = [
        {name: step_seconds(engine, each) for name, each in SETTINGS.items()} for _ in range(args.rounds)
    ]
    for name in SETTINGS:
        ratio = median(times[name] / times["top-k"] for times in rounds)
        print(f"{name}: {1000 * median(times[name] for times in rounds):.1f} ms a step ({ratio:.2f}x)")


if __name__ == "__main__":
    main()
