"""The race's work given straight to the engine, to show what serving it costs.

Run as a program, it loads a model and answers each JSON line of prompts with a JSON line of replies.
"""

import json
import sys
import time
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import gemma_engine
from gemma_engine.types import Request, Sampling
from loadtest.race.client import Reply

if TYPE_CHECKING:
    from gemma_engine.core.engine import Engine


def generate_together(
    engine: "Engine", prompts: list[list[int]], max_tokens: int, sampling: dict[str, Any]
) -> list[Reply]:
    requests = [
        Request(str(seed), tuple(prompt), max_tokens, Sampling(**sampling), seed, ignore_eos=True)
        for seed, prompt in enumerate(prompts)
    ]
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    tokens: Counter[str] = Counter()
    cached: Counter[str] = Counter()
    start = time.perf_counter()
    for request in requests:
        engine.add(request)
    while engine.busy:
        for event in engine.step():
            name = event.request_id
            last[name] = time.perf_counter() - start
            first.setdefault(name, last[name])
            tokens[name] += len(event.tokens)
            cached[name] = max(cached[name], event.cached_tokens)
    return [Reply(first[r.id], last[r.id], len(r.prompt), tokens[r.id], cached[r.id]) for r in requests]


def main() -> None:
    answers = sys.stdout
    sys.stdout = sys.stderr
    engine = gemma_engine.Engine.load(sys.argv[1], precision=sys.argv[2])
    for line in sys.stdin:
        replies = generate_together(engine, **json.loads(line))
        print(json.dumps([asdict(reply) for reply in replies]), file=answers, flush=True)


if __name__ == "__main__":
    main()
