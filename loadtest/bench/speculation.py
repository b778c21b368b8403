"""What prompt lookup gains when a reply copies its prompt, and costs when it does not. Needs a chat model."""

import argparse
import time
from statistics import median

from gemma_engine import Engine

TOPICS = ("a lighthouse keeper", "how bread rises", "the first day at a new job")
CODE = """\
def summarise(path):
    rows = []
    with open(path) as file:
        for line in file:
            name, price, count = line.strip().split(",")
            rows.append((name, float(price) * int(count)))
    rows.sort(key=lambda row: row[1], reverse=True)
    total = sum(value for _, value in rows)
    for name, value in rows[:10]:
        print(f"{name:<20}{value:10.2f}{value / total:8.1%}")
    return rows
"""
# Its rows match earlier ones, and then go another way.
TABLE = "".join(f"| sensor {7 * row % 23} | {31 * row % 97} | {17 * row % 89} |\n" for row in range(1, 9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    workloads: dict[str, list[tuple[str, float]]] = {
        "copy and edit": [(f"```python\n{CODE}```\nRewrite this code with `rows` renamed to `results`.", 0)],
        "a table": [(f"Go on with this table, for twenty more rows.\n\n{TABLE}", 1)],
        "free writing": [(f"Write a few paragraphs about {topic}.", 1) for topic in TOPICS],
    }
    engines = [
        Engine.load(args.model, precision=args.precision, max_batch=1, prefix_cache=False, speculation=on)
        for on in (False, True)
    ]
    for name, prompts in workloads.items():
        gains = []
        for seed in range(args.rounds):
            for prompt, temperature in prompts:
                texts = set()
                seconds = []
                for engine in engines:
                    start = time.perf_counter()
                    texts.add(
                        engine.generate(
                            prompt, chat=True, max_tokens=192, temperature=temperature, seed=seed
                        ).text
                    )
                    seconds.append(time.perf_counter() - start)
                if len(texts) > 1:
                    raise SystemExit(f"speculation changed a reply: {texts}")
                gains.append(seconds[0] / seconds[1])
        print(f"{name}: {median(gains):.2f}x (from {min(gains):.2f} to {max(gains):.2f}), prefill included")


if __name__ == "__main__":
    main()
