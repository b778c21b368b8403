"""What the output head and the sampler say about one position."""

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np

from gemma_engine.sampling.draw import Draw
from gemma_engine.types import Logprob

_DIGITS = Context(prec=18)


class Scores(NamedTuple):
    logits: np.ndarray
    tokens: np.ndarray | None = None  # a shortlist's ids, best first; None when `logits` is the vocabulary
    hidden: np.ndarray | None = None  # the head's input
    # From the sampler, as far as the `Draw` asked:
    is_finite: bool = True  # minus infinity is a masked token, and fine unless they all are
    token: int = 0
    probability: float = 0.0  # of that token, among those that top_k left
    log_total: float = math.nan
    alternatives: Sequence[int] = ()  # best first

    def log_softmax(self) -> np.ndarray:
        return self.logits - np.float32(self.log_total)

    def logprob(self, token: int) -> Logprob:
        tokens = [token, *self.alternatives]
        own, *others = (logit - self.log_total for logit in self.logits[tokens].tolist())
        return Logprob(own, tuple(zip(tokens[1:], others, strict=True)))


Sampler = Callable[[Sequence[Scores], Sequence[Draw]], list[Scores]]


def best_of(logits: np.ndarray, count: int) -> np.ndarray:
    """Their indices, best first. Ties go to the lower, as they do in a shortlist."""
    if not (count := min(count, len(logits))):
        return np.empty(0, int)
    found = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return found[np.argsort(-logits[found], kind="stable")[:count]]


def exp(x: float) -> float:
    """The same bits on every CPU, which neither NumPy's nor libm's gives."""
    return float(_DIGITS.exp(Decimal(x)))
