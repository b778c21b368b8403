"""What the output head says about one position."""

from typing import NamedTuple

import numpy as np

from gemma_engine.types import Logprob

SHORTLIST = 64  # Gemma's own top_k, and the largest that common clients send by default


class Scores(NamedTuple):
    logits: np.ndarray
    tokens: np.ndarray | None = None  # a shortlist's ids, best first; None when `logits` is the vocabulary
    hidden: np.ndarray | None = None  # the head's input

    def are_finite(self) -> bool:
        """NaN spreads through `max`. Minus infinity is a masked token, and fine unless they all are."""
        return bool(np.isfinite(self.logits.max()))

    def best(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and logits, best first. Ties go to the lower id, as they do in a shortlist."""
        if self.tokens is not None:
            return self.tokens[:count], self.logits[:count]
        if not (count := min(count, len(self.logits))):
            return np.empty(0, int), self.logits[:0]
        bar = self.logits.max() if count == 1 else np.partition(self.logits, -count)[-count]
        tokens = np.flatnonzero(self.logits >= bar)
        tokens = tokens[np.argsort(-self.logits[tokens], kind="stable")[:count]]
        return tokens, self.logits[tokens]

    def log_softmax(self) -> np.ndarray:
        return self.logits - np.float32(self.log_total())

    def logprob(self, token: int, alternatives: int) -> Logprob:
        log_total = self.log_total()
        top = zip(*self.best(alternatives), strict=True)
        return Logprob(
            float(self.logits[token]) - log_total,
            tuple((int(other), float(logit) - log_total) for other, logit in top),
        )

    def log_total(self) -> float:
        assert self.tokens is None, "a shortlist cannot be normalised"
        peak = self.logits.max()
        return float(peak) + float(np.log(np.exp(self.logits - peak).sum(dtype=np.float64)))
