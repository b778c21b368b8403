"""What decisions and guidance cost, and how often decisions are right, on a running service.

The labels in decisions.json are model-labelled: a language model wrote each text to fit its label.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import median

from loadtest.bench.client import call

ROUNDS = 5


def accuracy(url: str) -> None:
    print("| task | chance | right | with `average_orders` | mean `code_mass` |\n|---|---|---|---|---|")
    for task in json.loads(Path(__file__).with_name("decisions.json").read_text()):
        question = {
            "type": "choice",
            "instructions": task["question"],
            "choices": [{"value": v} for v in task["texts"]],
        }
        items = [(text, label) for label, texts in task["texts"].items() for text in texts]
        cells = []
        for averaged in (False, True):
            body = {"questions": [question], "average_orders": averaged, "code_mass": True}
            answers = [
                call(f"{url}/v1/decisions", body | {"input": text})[0]["answers"][0] for text, _ in items
            ]
            right = sum(answer["choice"] == label for answer, (_, label) in zip(answers, items, strict=True))
            cells.append(f"{right} of {len(items)}")
        mass = sum(answer["code_mass"] for answer in answers) / len(answers)
        print(f"| {task['name']} | {len(items) // len(task['texts'])} | {' | '.join(cells)} | {mass:.2f} |")


def costs(url: str) -> None:
    def ask(questions: int) -> float:
        state = "".join(random.choices("0123456789", k=1000))  # a token each, and never cached
        asked = [
            {"type": "predicate", "instructions": f"Is {n} the commonest digit?"} for n in range(questions)
        ]
        return call(f"{url}/v1/decisions", {"input": state, "questions": asked})[1]

    def write(scale: float) -> float:
        body = {
            "prompt": "A letter about",
            "negative_prompt": "A",
            "guidance_scale": scale,
            "ignore_eos": True,
        }
        return call(f"{url}/v1/completions", body | {"max_tokens": 64})[1]

    print(f"ten questions against one: {median(ask(10) / ask(1) for _ in range(ROUNDS)):.2f}")
    print(f"a guided step against a plain one: {median(write(1.5) / write(1) for _ in range(ROUNDS)):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("accuracy", "costs"))
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    {"accuracy": accuracy, "costs": costs}[args.what](args.url)


if __name__ == "__main__":
    main()
