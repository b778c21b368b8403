"""How far the screened head moves the sampling distribution: python -m loadtest.bench.screening MODEL TEXT"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemma_engine.core.loaded_model import load_model
from gemma_engine.diagnosis.served import OPTIONS, Harness
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.loading import fetch, open_checkpoint
from gemma_engine.sampling import SHORTLIST, Draw, Scores
from gemma_engine.sampling.scores import best_of
from gemma_engine.types import Sampling


class Report(NamedTuple):
    mean_total_variation: float  # at temperature 1 over the whole shortlist, whose tail is what can be lost
    worst_total_variation: float
    same_best: float
    recall: float


def compare_heads(source: str, tokens: list[int]) -> Report:
    model = load_model(source, OPTIONS)
    hidden = Harness(model.runner, model.layout).outputs(tokens)
    screened = list(model.head.score(hidden, [LogitsRequest("best", Draw(Sampling()))] * len(hidden)))
    rows = []
    for rough, full in zip(
        screened, model.head.score(hidden, [LogitsRequest("all")] * len(hidden)), strict=True
    ):
        p = _distribution(full)
        q = _distribution(rough)
        overlap = sum(min(p[token], q[token]) for token in p.keys() & q.keys())
        rows.append((1 - overlap, next(iter(p)) == next(iter(q)), len(p.keys() & q.keys()) / len(p)))
    variation, same_best, recall = np.array(rows).T
    return Report(*map(float, (variation.mean(), variation.max(), same_best.mean(), recall.mean())))


def _distribution(scores: Scores) -> dict[int, float]:
    best = best_of(scores.logits, SHORTLIST)
    tokens = best if scores.tokens is None else scores.tokens[best]
    logits = scores.logits[best]
    weights = np.exp(logits.astype(np.float64) - logits[0])
    return dict(zip(tokens.tolist(), weights / weights.sum(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    tokens = open_checkpoint(fetch(args.model)).tokenizer.encode_prompt(args.text.read_text()).tokens
    print(compare_heads(args.model, list(tokens[: args.tokens])))


if __name__ == "__main__":
    main()
