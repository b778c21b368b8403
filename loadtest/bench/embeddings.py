"""How long 1,000 passages take to embed: over HTTP for us and llama-server, and in sentence-transformers."""

import argparse
import json
import random
import subprocess
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import numpy as np

from gemma_engine.system.topology import usable_cores
from loadtest import SERVE
from loadtest.bench.client import call
from loadtest.race.contenders import LLAMA, OURS, Launch, started

WORDS = (Path(__file__).parents[2] / "tests/goldens/text.txt").read_text().split()
PEER = Path(__file__).with_name("sentence_transformers_peer.py")
WARMING_PASSAGES = 32

Result = tuple[list[list[float]], float]  # the vectors, and the seconds that they took
Contender = Callable[[list[str]], Result]


def over_http(launch: Launch, passages: list[str]) -> Result:
    with started(launch, Path(mkdtemp())) as running:
        call(f"{running.url}/v1/embeddings", {"input": passages[:WARMING_PASSAGES]})
        reply, seconds = call(f"{running.url}/v1/embeddings", {"input": passages})
    return [each["embedding"] for each in reply["data"]], seconds


def in_library(python: str, model: str, dtype: str, passages: list[str]) -> Result:
    command = python, "-P", str(PEER), model, dtype, str(usable_cores())
    done = subprocess.run(command, input=json.dumps(passages).encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


def contenders(args: argparse.Namespace) -> dict[str, Contender]:
    ours = *SERVE, "--model", args.model
    launches = [Launch(OURS, (*ours, "--precision", args.precision))]
    for slots in args.slots:
        theirs = (
            *(args.llama_server, "--model", args.gguf or args.model, "--embeddings"),
            *("--threads", str(usable_cores()), "--parallel", str(slots)),
            *("--batch-size", "2048", "--ubatch-size", "2048", "--cache-ram", "0", "--no-ui", "--offline"),
        )
        launches.append(Launch(f"{LLAMA} with {slots} slots", theirs))
    found: dict[str, Contender] = {launch.contender: partial(over_http, launch) for launch in launches}
    for dtype in ("float32", "bfloat16") if args.peer_python else ():
        found[f"sentence-transformers in {dtype}"] = partial(in_library, args.peer_python, args.model, dtype)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="auto", help="ours")
    parser.add_argument("--gguf", metavar="FILE", help="the model for llama-server, if MODEL is not a GGUF")
    parser.add_argument("--llama-server", default=LLAMA, metavar="PATH")
    parser.add_argument("--slots", type=int, nargs="*", default=[1, 8], help="llama-server's")
    parser.add_argument("--peer-python", metavar="PATH", help="one that has sentence-transformers")
    parser.add_argument("--passages", type=int, default=1000, help="of 20 to 100 words")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    draw = random.Random(0)
    starts = draw.choices(range(len(WORDS) - 100), k=args.passages)
    passages = [" ".join(WORDS[start : start + draw.randint(20, 100)]) for start in starts]
    seconds = defaultdict(list)
    vectors = {}
    for name, embed in list(contenders(args).items()) * args.rounds:
        vectors[name], took = embed(passages)
        seconds[name].append(took)
    for name, each in seconds.items():
        ratio = median(each) / median(seconds[OURS])
        cosines = np.multiply(vectors[name], vectors[OURS]).sum(axis=1)
        print(f"{name}: {median(each):.2f} s ({ratio:.2f}x), least cosine with ours {cosines.min():.5f}")


if __name__ == "__main__":
    main()
