"""A decision: the probabilities of the first few codes after a prompt. Nothing is generated."""

import numpy as np

from gemma_engine.cache.sequence import Sequence
from gemma_engine.model.head import Want
from gemma_engine.readouts.codes import CodeHead
from gemma_engine.reply import Reply
from gemma_engine.sampling import Scores
from gemma_engine.spec import Decision, Request


class DecisionReply(Reply):
    def __init__(self, request: Request, head: CodeHead) -> None:
        super().__init__(request, frozenset())
        assert request.question
        self._question = request.question
        self._head = head

    def want(self, sequence: Sequence, position: int) -> Want:
        return Want("all" if self._question.reports_code_mass else "hidden")

    def read(self, sequence: Sequence, position: int, scores: Scores) -> None:
        count, head = self._question.options, self._head
        assert scores.hidden is not None
        # Not a matrix product: BLAS would choose the order of the sums by its thread count.
        logits = (head.weights[:count] * scores.hidden.astype(np.float64)).sum(axis=1) / head.temperature
        if not np.isfinite(logits).all():
            return self._fail(f"the model's logits at position {position} are not finite")
        weights, mass = np.exp(logits - logits.max()), None
        if self._question.reports_code_mass:
            mass = float(np.exp(scores.log_softmax()[head.tokens[:count]], dtype=np.float64).sum())
        self._event.decision = Decision(tuple((weights / weights.sum()).tolist()), mass)
        self._event.finish_reason = "stop"
