"""What a draft model gains for one greedy client, over HTTP, for us and for llama-server."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from gemma_engine.system.topology import usable_cores
from loadtest import SERVE
from loadtest.bench.client import call
from loadtest.race.contenders import Launch, started

PROMPTS = {
    "chat": (
        "Explain why the sky is blue.",
        "What should I think about before adopting a dog?",
        "Write a short email asking a colleague to move our meeting to Friday.",
    ),
    "code": (
        "Write a Python function that merges two sorted lists.",
        "Write a Python class for a stack, with push, pop and peek.",
        "Write a JavaScript function that counts the words in a string.",
    ),
}
PLAIN = "gemma-serve"
DRAFTED = "gemma-serve with the draft"


def launches(model: str, draft: str, llama_server: str, guesses: list[int]) -> list[Launch]:
    ours = *SERVE, "--model", model
    theirs = (
        *(llama_server, "--model", model, "--model-draft", draft, "--spec-type", "draft-simple"),
        *("--threads", str(usable_cores()), "--parallel", "1", "--ctx-size", "512", "--no-ui", "--offline"),
    )
    return [
        Launch(PLAIN, (*ours, "--no-speculation")),
        Launch(DRAFTED, (*ours, "--draft-model", draft)),
        *(Launch(f"llama-server with {n} guesses", (*theirs, "--spec-draft-n-max", str(n))) for n in guesses),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--guesses", type=int, nargs="*", default=[3], help="llama-server's, at each step")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    contenders = launches(args.model, args.draft, args.llama_server, args.guesses)
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    texts: dict[str, list[str]] = defaultdict(list)
    logs = Path(mkdtemp())
    for launch in contenders * args.rounds:
        with started(launch, logs) as running:
            running.complete([[1, 2, 3]], 2)
            for kind, prompts in PROMPTS.items():
                tokens = 0
                total = 0.0
                for prompt in prompts:
                    messages = [{"role": "user", "content": prompt}]
                    body = {"messages": messages, "temperature": 0, "max_tokens": args.tokens}
                    reply, seconds = call(f"{running.url}/v1/chat/completions", body)
                    texts[launch.contender].append(reply["choices"][0]["message"]["content"])
                    tokens += reply["usage"]["completion_tokens"]
                    total += seconds
                rates[kind, launch.contender].append(tokens / total)
    if texts[PLAIN] != texts[DRAFTED]:
        raise SystemExit("the draft model changed a reply")
    for (kind, contender), each in sorted(rates.items()):
        gain = median(each) / median(rates[kind, PLAIN])
        print(f"{kind}, {contender}: {median(each):.1f} tokens a second, prompt included ({gain:.2f}x)")


if __name__ == "__main__":
    main()
