"""Prefill and decoding in process, interleaved with llama-batched-bench on the same file and cores.

Ours includes scheduling and sampling, which theirs leaves out. Speculation and the prefix cache are off.
"""

import argparse
import json
import random
import subprocess
import time
from statistics import median

from gemma_engine import Engine
from gemma_engine.system.topology import usable_cores
from gemma_engine.types import Request, Sampling

PROMPT = 128
REPLY = 32
CROWD = 16
MEASURES = (f"prefill {PROMPT}", "decode, 1 sequence", f"decode, {CROWD} sequences")


def run_ours(engine: Engine) -> tuple[float, float, float]:
    prefill, alone = _run_batch(engine, 1)
    return prefill, alone, _run_batch(engine, CROWD)[1]


def _run_batch(engine: Engine, sequences: int) -> tuple[float, float]:
    """Tokens per second while prompts are read, and then while every sequence decodes."""
    ids = [str(index) for index in range(sequences)]
    for id in ids:
        prompt = tuple(random.choices(range(engine.card.vocab_size), k=PROMPT))
        engine.add(Request(id, prompt, 2 * REPLY, Sampling(1.0, 64, 0.95), ignore_eos=True))
    start = time.perf_counter()
    while len(engine.step()) < sequences:
        pass
    prefilled = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(REPLY))
    decoded = time.perf_counter()
    for id in ids:
        engine.abort(id)
    return sequences * PROMPT / (prefilled - start), tokens / (decoded - prefilled)


def run_theirs(program: str, model: str) -> tuple[float, float, float]:
    """Each figure is the better one, with or without flash attention."""
    runs = []
    for flash in ("on", "off"):
        flags = f"-c 4096 -npp {PROMPT} -ntg {REPLY} -npl 1,{CROWD} -t {usable_cores()} -fa {flash}"
        command = [program, "-m", model, *flags.split(), "--output-format", "jsonl"]
        lines = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines()
        alone, crowd = (json.loads(line) for line in lines if line.startswith("{"))
        runs.append((alone["speed_pp"], alone["speed_tg"], crowd["speed_tg"]))
    prefill, alone, crowd = map(max, *runs)
    return prefill, alone, crowd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-batched-bench", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engines = [
        Engine.load(args.model, speculation=False, prefix_cache=False, screened_head=screened)
        for screened in (True, False)
    ]
    for engine in engines:
        _run_batch(engine, 1)
    rounds = [
        (run_theirs(args.llama_batched_bench, args.model), *map(run_ours, engines))
        for _ in range(args.rounds)
    ]

    print("| tokens/s | llama.cpp | gemma-serve | without the screened head |\n|---|---|---|---|")
    for index, measure in enumerate(MEASURES):
        theirs, *ours = (median(figures[index] for figures in runs) for runs in zip(*rounds, strict=True))
        print(f"| {measure} | {theirs:.0f} |", *(f"{rate:.0f} ({rate / theirs:.2f}x) |" for rate in ours))


if __name__ == "__main__":
    main()
