"""Changes to a row's logits before the draw. Each is a function of the request and its tokens so far."""

from collections.abc import Callable, Sequence

import numpy as np

from gemma_engine.types import Request

Adjustment = Callable[[np.ndarray, np.ndarray], None]  # changes logits in place, given the whole sequence


def adjustments(request: Request, stop_tokens: Sequence[int]) -> list[Adjustment]:
    """Those that this request asks for, in the order in which they apply."""
    start, penalties = len(request.prompt), request.penalties

    def bias(logits: np.ndarray, _: np.ndarray) -> None:
        tokens, amounts = zip(*request.logit_bias, strict=True)
        logits[list(tokens)] += amounts

    def penalise_repetition(logits: np.ndarray, tokens: np.ndarray) -> None:
        seen = logits[tokens]  # the prompt counts too, as in transformers
        logits[tokens] = np.where(seen > 0, seen / penalties.repetition, seen * penalties.repetition)

    def penalise_use(logits: np.ndarray, tokens: np.ndarray) -> None:
        used, counts = np.unique(tokens[start:], return_counts=True)
        logits[used] -= penalties.presence + penalties.frequency * counts

    def forbid_stopping(logits: np.ndarray, tokens: np.ndarray) -> None:
        if len(tokens) - start < request.min_tokens:
            logits[list(stop_tokens)] = -np.inf

    wanted = [
        (bias, request.logit_bias),
        (penalise_repetition, penalties.repetition != 1),
        (penalise_use, penalties.presence or penalties.frequency),
        (forbid_stopping, request.min_tokens),
    ]
    return [adjustment for adjustment, is_wanted in wanted if is_wanted]
