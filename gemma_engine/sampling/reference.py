"""The `Sampler` in NumPy: temperature, then top-k, then top-p, then min-p, as in transformers.

It draws from the same distributions as the kernels, but without top-k not always the same token.
"""

from collections.abc import Sequence

import numpy as np

from gemma_engine.sampling.draw import Draw
from gemma_engine.sampling.scores import Scores, best_of


def sample(rows: Sequence[Scores], draws: Sequence[Draw]) -> list[Scores]:
    return list(map(_sample_row, rows, draws))


def log_total(logits: np.ndarray) -> float:
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def adjusted(logits: np.ndarray, draw: Draw) -> np.ndarray:
    logits = logits.copy()
    if draw.bias:
        logits[np.array(draw.bias[0], int)] += np.array(draw.bias[1], np.float32)
    if penalties := draw.penalties:
        history = np.array(draw.history)
        seen = logits[history]  # the prompt counts too, as in transformers
        logits[history] = np.where(seen > 0, seen / penalties.repetition, seen * penalties.repetition)
        used, counts = np.unique(history[draw.prompt_length :], return_counts=True)
        logits[used] -= penalties.presence + penalties.frequency * counts
    if draw.allowed is not None:
        logits[
            np.unpackbits(draw.allowed.view(np.uint8), count=len(logits), bitorder="little") == 0
        ] = -np.inf
    return logits


def _sample_row(scores: Scores, draw: Draw) -> Scores:
    logits = scores.logits
    if draw.alternatives is not None and np.isfinite(logits.max()):
        scores = scores._replace(
            log_total=log_total(logits), alternatives=best_of(logits, draw.alternatives).tolist()
        )
    if draw.sampling and scores.tokens is None and np.isfinite(logits.max()):
        logits = adjusted(logits, draw)
    if not np.isfinite(logits.max()):  # NaN spreads through `max`
        return scores._replace(is_finite=False)
    if not (sampling := draw.sampling):
        return scores

    order = best_of(logits, sampling.top_k or len(logits))
    # At 1e-30 every token but the best already weighs nothing; any lower, and the division overflows.
    weights = np.exp(
        (logits[order] - logits.max()).astype(np.float64) / max(sampling.temperature or 1, 1e-30)
    )
    ahead = weights.cumsum() - weights
    is_kept = (
        (ahead < sampling.top_p * weights.sum()) & (weights >= sampling.min_p) & (sampling.temperature > 0)
    )
    kept = weights[: max(1, np.count_nonzero(is_kept))].cumsum()
    drawn = kept[:-1].searchsorted(draw.chance * kept[-1], side="right")
    token = order[drawn] if scores.tokens is None else scores.tokens[order[drawn]]
    return scores._replace(token=int(token), probability=float(weights[drawn] / weights.sum()))
