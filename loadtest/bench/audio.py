"""What a minute of sound costs: to be heard, beside as many tokens of text, and to be transcribed.

python -m loadtest.bench.audio random:gemma-4-e2b --precision q8
"""

import argparse
import base64
import random
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from loadtest import SERVE
from loadtest.bench.client import call
from loadtest.race.contenders import OURS, Launch, started
from loadtest.sounds import noise

SECONDS = 60
SPOKEN_TOKENS = 200  # in that time, at 150 words a minute


def measure(url: str) -> tuple[int, float, float, float]:
    """The prompt's tokens; the seconds to the first token, to the last, and to the first after text."""
    sound = {"data": base64.b64encode(noise(SECONDS)).decode()}
    messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": sound}]}]
    body = {"messages": messages, "ignore_eos": True}
    reply, hearing = call(f"{url}/v1/chat/completions", body | {"max_tokens": 1})
    _, writing = call(f"{url}/v1/chat/completions", body | {"max_tokens": SPOKEN_TOKENS})
    tokens = reply["usage"]["prompt_tokens"]
    text = random.choices(range(1000, 30_000), k=tokens)
    _, reading = call(f"{url}/v1/completions", {"prompt": text, "max_tokens": 1})
    return tokens, hearing, hearing + writing, reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    command = *SERVE, "--model", args.model
    # A random model repeats itself, so its drafts would all be right.
    launch = Launch(OURS, (*command, "--precision", args.precision, "--no-speculation"))
    with started(launch, Path(mkdtemp())) as running:
        rounds = [measure(running.url) for _ in range(args.rounds)]
    tokens, first, last, text = map(median, zip(*rounds, strict=True))
    print(
        f"{tokens:.0f} tokens: the first of the reply after {first:.1f} s, or {text:.1f} s if they are text"
    )
    print(f"{SPOKEN_TOKENS} tokens of reply after {last:.1f} s")


if __name__ == "__main__":
    main()
