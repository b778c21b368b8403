"""Temperature, then top-k, then top-p, then min-p, as in transformers."""

import hashlib

import numpy as np

from gemma_engine.sampling.scores import SHORTLIST, Scores
from gemma_engine.types import Sampling


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1). With no generator state to lose, a sequence can be resumed anywhere."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def fits_shortlist(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or 0 < sampling.top_k <= SHORTLIST


def draw(scores: Scores, sampling: Sampling, chance: float) -> int:
    """The token at `chance`, in [0, 1), along the filtered distribution."""
    if sampling.temperature == 0:
        return int(scores.best(1)[0][0])
    if sampling.top_k:
        tokens, logits = scores.best(sampling.top_k)
        weights = _weights(logits, sampling.temperature)
        total = weights.sum()
    else:
        weights = _weights(scores.logits, sampling.temperature)
        if sampling.top_p == 1:
            return _pick(weights, sampling.min_p, chance)
        # Sort only what can be in the nucleus: together, the lighter tokens weigh less than 1 - top_p.
        total = weights.sum()
        tokens, _ = scores.best(int(np.count_nonzero(weights >= (1 - sampling.top_p) * total / len(weights))))
        weights = weights[tokens]
    nucleus = weights[: weights.cumsum().searchsorted(sampling.top_p * total) + 1]
    return int(tokens[_pick(nucleus, sampling.min_p, chance)])


def _weights(logits: np.ndarray, temperature: float) -> np.ndarray:
    # At 1e-30 every token but the best already weighs nothing; any lower, and the division overflows.
    return np.exp((logits - logits.max()).astype(np.float64) / max(temperature, 1e-30))


def _pick(weights: np.ndarray, lightest: float, chance: float) -> int:
    """The best token weighs 1."""
    cumulative = (np.where(weights >= lightest, weights, 0) if lightest else weights).cumsum()
    return int(cumulative[:-1].searchsorted(chance * cumulative[-1], side="right"))
