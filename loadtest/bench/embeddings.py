"""How long 256 texts take to embed, over HTTP, for us and for llama-server on the same GGUF file."""

import argparse
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import numpy as np

from gemma_engine.system.topology import usable_cores
from loadtest.bench.client import call
from loadtest.race.contenders import LLAMA, OURS, Launch, started

WORDS = (Path(__file__).parents[2] / "tests/goldens/text.txt").read_text().split()


def launches(model: str, llama_server: str, slots: list[int]) -> list[Launch]:
    theirs = (
        *(llama_server, "--model", model, "--embeddings", "--threads", str(usable_cores())),
        *("--batch-size", "2048", "--ubatch-size", "2048", "--cache-ram", "0", "--no-ui", "--offline"),
    )
    return [
        Launch(OURS, (str(Path(sys.executable).with_name("gemma-serve")), "serve", "--model", model)),
        *(Launch(f"{LLAMA} with {n} slots", (*theirs, "--parallel", str(n))) for n in slots),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", default=LLAMA, metavar="PATH")
    parser.add_argument("--slots", type=int, nargs="*", default=[1, 8], help="llama-server's")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    draw = random.Random(0)
    starts = draw.sample(range(len(WORDS) - 80), 256)
    texts = [" ".join(WORDS[start : start + draw.randint(10, 80)]) for start in starts]
    seconds = defaultdict(list)
    vectors = {}
    logs = Path(mkdtemp())
    for launch in launches(args.model, args.llama_server, args.slots) * args.rounds:
        with started(launch, logs) as running:
            call(f"{running.url}/v1/embeddings", {"input": "warm"})
            reply, took = call(f"{running.url}/v1/embeddings", {"input": texts})
        seconds[launch.contender].append(took)
        vectors[launch.contender] = np.array([each["embedding"] for each in reply["data"]])
    print(f"{reply['usage']['prompt_tokens']} tokens")
    for contender, each in seconds.items():
        ratio = median(each) / median(seconds[OURS])
        cosines = (vectors[contender] * vectors[OURS]).sum(axis=1)
        print(f"{contender}: {median(each):.1f} s ({ratio:.2f}x), least cosine with ours {cosines.min():.4f}")


if __name__ == "__main__":
    main()
