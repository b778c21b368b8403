"""A decision: the probabilities of the first few codes after a prompt."""

import numpy as np

from gemma_engine.readouts.codes import CodeHead
from gemma_engine.sampling import Scores
from gemma_engine.sampling.scores import exp
from gemma_engine.types import Decision, Question


def decide(question: Question, head: CodeHead, scores: Scores) -> Decision | None:
    """None if the logits are not finite."""
    assert scores.hidden is not None
    count = question.options
    # Not a matrix product: BLAS would choose the order of the sums by its thread count.
    logits = (head.weights[:count] * scores.hidden.astype(np.float64)).sum(axis=1) / head.temperature
    if not (scores.is_finite and np.isfinite(logits).all()):
        return None
    if cap := head.logit_cap:
        logits = np.array([cap - 2 * cap / (exp(2 * logit / cap) + 1) for logit in logits])  # cap * tanh
    weights = np.array([exp(logit) for logit in logits - logits.max()])
    mass = None
    if question.reports_code_mass:
        mass = sum(exp(scores.logprob(token).value) for token in head.tokens[:count])
    return Decision(tuple((weights / weights.sum()).tolist()), mass)
