"""What the output head says about one position."""

from typing import NamedTuple

import numpy as np

from gemma_engine.spec import Logprob

SHORTLIST = 64  # Gemma's own top_k, and the largest that common clients send by default


class Scores(NamedTuple):
    logits: np.ndarray
    tokens: np.ndarray | None = None  # a shortlist's ids, best first; None when `logits` is the vocabulary

    def are_finite(self) -> bool:
        """NaN spreads through `max`. Minus infinity is a masked token, and fine unless they all are."""
        return bool(np.isfinite(self.logits.max()))

    def best(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and logits, best first. Ties go to the lower id, as they do in a shortlist."""
        if self.tokens is not None:
            return self.tokens[:count], self.logits[:count]
        count = min(count, len(self.logits))
        bar = self.logits.max() if count <= 1 else np.partition(self.logits, -count)[-count]
        tokens = np.flatnonzero(self.logits >= bar)
        tokens = tokens[np.argsort(-self.logits[tokens], kind="stable")[:count]]
        return tokens, self.logits[tokens]

    def logprob(self, token: int, alternatives: int) -> Logprob:
        assert self.tokens is None, "a shortlist cannot be normalised"
        peak = self.logits.max()
        log_total = float(peak) + float(np.log(np.exp(self.logits - peak).sum(dtype=np.float64)))
        top = zip(*self.best(alternatives), strict=True) if alternatives else ()
        return Logprob(
            float(self.logits[token]) - log_total,
            tuple((int(other), float(logit) - log_total) for other, logit in top),
        )
