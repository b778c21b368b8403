"""Classifier-free guidance: a second sequence, from the negative prompt, gets every token of the first.

The two are ordinary sequences, usually rows of the same step. One that has been scored while the other could
not run gives up its place and pages, so that a half never holds what the other half is waiting for.
"""

from collections.abc import Collection

from gemma_engine.cache.sequence import Sequence
from gemma_engine.model.head import Want
from gemma_engine.reply import Reply
from gemma_engine.sampling import Scores
from gemma_engine.scheduler import Scheduler
from gemma_engine.spec import Request


class GuidedReply(Reply):
    def __init__(self, request: Request, stop_tokens: frozenset[int]) -> None:
        super().__init__(request, stop_tokens)
        assert request.guidance
        self._negative = self._sequence_after(request.guidance.negative_prompt)
        self._scale = request.guidance.scale
        self._scored: dict[Sequence, Scores] = {}  # for the coming token
        self.sequences.append(self._negative)

    @property
    def most_drafts(self) -> int:
        return 0

    def want(self, sequence: Sequence, position: int) -> Want:
        return super().want(sequence, position) if position + 1 < len(sequence.tokens) else Want("all")

    def read(self, sequence: Sequence, position: int, scores: Scores) -> None:
        if position + 1 < len(sequence.tokens):
            # The prompt is being scored; or this half, scored in an earlier step, has just been extended.
            if sequence is self.sequence and position + 1 < len(self.request.prompt):
                super().read(sequence, position, scores)
            return
        self._scored[sequence] = Scores(scores.logits.copy())
        if len(self._scored) == 2:
            super().read(self.sequence, len(self.sequence.tokens) - 1, self._scored[self.sequence])
            self._negative.tokens.extend(self._event.tokens)
            self._scored = {}

    def regroup(self, scheduler: Scheduler, stepped: Collection[Sequence]) -> None:
        for half, other in ((self.sequence, self._negative), (self._negative, self.sequence)):
            if half in self.sequences and half in self._scored and other not in stepped:
                self.sequences.remove(half)
                scheduler.remove(half)
            elif half not in self.sequences and half not in self._scored:
                self.sequences.append(half)
                half.read_from = len(half.tokens) - 1
                scheduler.add(half)

    def _are_finite(self, scores: Scores) -> bool:
        return all(each.are_finite() for each in (scores, *self._scored.values()))

    def _adjusted(self, scores: Scores) -> Scores:
        wanted, negative = scores.log_softmax(), self._scored[self._negative].log_softmax()
        return super()._adjusted(Scores(negative + self._scale * (wanted - negative)))
