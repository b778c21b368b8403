"""Reading a prompt in process, interleaved with the llama-bench of llama.cpp or of a fork of it."""

import argparse
import json
import random
import shlex
import subprocess
from statistics import median

from gemma_engine import Engine
from gemma_engine.system.topology import usable_cores
from loadtest.race.in_process import generate_together

PROMPT = 256


def our_rate(engine: Engine) -> float:
    [reply] = generate_together(engine, [random.choices(range(engine.card.vocab_size), k=PROMPT)], 1, {})
    return PROMPT / reply.first_token


def their_rate(command: list[str], model: str) -> float:
    flags = f"-p {PROMPT} -n 0 -r 1 -t {usable_cores()} -o json".split()
    output = subprocess.check_output([*command, "-m", model, *flags], stderr=subprocess.DEVNULL)
    return float(json.loads(output)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--llama-bench", type=shlex.split, required=True, metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for model in args.models:
        engine = Engine.load(model, max_batch=1)
        our_rate(engine)
        rounds = [(their_rate(args.llama_bench, model), our_rate(engine)) for _ in range(args.rounds)]
        theirs, ours = map(median, zip(*rounds, strict=True))
        print(
            f"{model}: {theirs:.1f} against our {ours:.1f} tokens a second ({ours / theirs:.2f}x)", flush=True
        )


if __name__ == "__main__":
    main()
