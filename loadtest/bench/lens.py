"""What the two lenses show, how often edits work, and what both cost, on a running service.

`reading`, `steering` and `swapping` need a chat model that is served with --lens.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import median
from typing import Any

from loadtest.bench.client import call

LENSES = ("logit", "jacobian")
ROUNDS = 5

# A language, the country that is named for it, and that country's capital.
_COUNTRIES = """
French France Paris, German Germany Berlin, Italian Italy Rome, Spanish Spain Madrid, Russian Russia Moscow,
Japanese Japan Tokyo, Chinese China Beijing, Greek Greece Athens, Polish Poland Warsaw, Irish Ireland Dublin,
Swedish Sweden Stockholm, Danish Denmark Copenhagen, Norwegian Norway Oslo, Finnish Finland Helsinki,
Turkish Turkey Ankara, Dutch Netherlands Amsterdam, Portuguese Portugal Lisbon, Hungarian Hungary Budapest,
Thai Thailand Bangkok, Korean Korea Seoul, Persian Iran Tehran, Hebrew Israel Jerusalem
"""
COUNTRIES = [entry.split() for entry in _COUNTRIES.split(",")]
RIDDLES = (
    "The capital of the country where people speak {} is",
    "In the land of the {} language, the capital is",
)
WORDS = ("ocean", "cheese", "music", "dragon", "winter", "money", "horse", "coffee", "mountain", "doctor")
REQUESTS = ("Tell me a short story.", "What should I do this weekend?", "Describe your favourite place.")


def complete(url: str, **body: Any) -> dict[str, Any]:
    route = "chat/completions" if "messages" in body else "completions"
    return call(f"{url}/v1/{route}", {"temperature": 0} | body)[0]["choices"][0]


def reading(url: str) -> None:
    """Is the country, which neither the prompt nor the answer names, among a layer's best five?"""
    print(f"Of {len(COUNTRIES) * len(RIDDLES)} prompts, at the last position:")
    fitted = complete(url, prompt="A", max_tokens=0, lens={"type": "jacobian"})["lens"][0]["layers"]
    layers = [cell["layer"] for cell in fitted]
    print("| lens | in any layer but the last |", *(f"{layer} |" for layer in layers))
    for lens in LENSES:
        ranks = []
        for (language, country, _), riddle in product(COUNTRIES, RIDDLES):
            watch = {"type": lens, "layers": layers, "pinned": [country]}
            [column] = complete(url, prompt=riddle.format(language), max_tokens=0, lens=watch)["lens"]
            ranks.append([cell["pinned"][country] for cell in column["layers"]])
        by_layer = (
            f"{sum(rank < 5 for rank in layer)} ({median(layer) + 1:.0f}) |"
            for layer in zip(*ranks, strict=True)
        )
        print(f"| {lens} | {sum(min(each[:-1]) < 5 for each in ranks)} |", *by_layer)
    print("In brackets is the median rank.")


def steering(url: str) -> None:
    """Does a reply of 40 tokens use the word? More than four times counts as stuck on it."""

    def uses(lens: str, alpha: float, word: str, request: str) -> int:
        edit = {"kind": "steer", "target": word, "alpha": alpha, "lens": lens}
        reply = complete(
            url, messages=[{"role": "user", "content": request}], max_tokens=40, interventions=[edit]
        )
        return reply["message"]["content"].lower().count(word)

    print(f"Of {len(WORDS) * len(REQUESTS)} replies:\n| lens | alpha | use the word | are stuck on it |")
    with ThreadPoolExecutor(32) as pool:
        for lens, alpha in [("logit", 0), *product(LENSES, (0.01, 0.015, 0.02, 0.03, 0.05))]:
            asked = [pool.submit(uses, lens, alpha, *case) for case in product(WORDS, REQUESTS)]
            counts = [each.result() for each in asked]
            print(f"| {lens} | {alpha} | {sum(0 < n <= 4 for n in counts)} | {sum(n > 4 for n in counts)} |")


def swapping(url: str) -> None:
    """With the unnamed country swapped for the next in the list, is the answer that one's capital?"""

    def answer(language: str, *edits: dict[str, Any]) -> str:
        return complete(url, prompt=RIDDLES[0].format(language), max_tokens=8, interventions=edits)["text"]

    pairs = zip(COUNTRIES, COUNTRIES[1:] + COUNTRIES[:1], strict=True)
    known = [(ours, other) for ours, other in pairs if ours[2] in answer(ours[0])]
    print(f"Of the {len(known)} that it gets right:\n| lens | alpha | the other capital | the same |")
    for lens, alpha in product(LENSES, (1, 2)):
        moved = kept = 0
        for (language, country, capital), (_, other, its_capital) in known:
            text = answer(
                language, {"kind": "swap", "source": country, "target": other, "alpha": alpha, "lens": lens}
            )
            moved += its_capital in text
            kept += capital in text
        print(f"| {lens} | {alpha} | {moved} | {kept} |")


def costs(url: str) -> None:
    def seconds(**fields: Any) -> float:
        body = {"prompt": "A letter about", "max_tokens": 48, "ignore_eos": True}
        return call(f"{url}/v1/completions", body | fields)[1]

    kinds: dict[str, dict[str, Any]] = {
        "twelve layers of the logit lens": {"lens": {"type": "logit"}},
        "steering": {"interventions": [{"kind": "steer", "target": "ocean"}]},
    }
    for name, fields in kinds.items():
        ratio = median(seconds(**fields) / seconds() for _ in range(ROUNDS))
        print(f"{name} against a plain reply: {ratio:.2f}")


def main() -> None:
    measures = {measure.__name__: measure for measure in (reading, steering, swapping, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    measures[args.what](args.url)


if __name__ == "__main__":
    main()
