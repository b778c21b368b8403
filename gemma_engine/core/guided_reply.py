"""A guided reply: a second sequence, from the negative prompt, gets every token of the first.

The two are ordinary sequences, usually rows of the same step. One that has been scored while the other could
not run gives up its place and pages, so that a half never holds what the other half is waiting for.
"""

from gemma_engine.core.reply import Reply, StepResult
from gemma_engine.core.sequence import Sequence
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.readouts.guidance import guide
from gemma_engine.sampling import Draw, Sampler, Scores
from gemma_engine.types import Chunk, Request, SequenceId


class GuidedReply(Reply):
    def __init__(
        self, request: Request, stop_tokens: frozenset[int], two_way: bool, sampler: Sampler
    ) -> None:
        super().__init__(request, stop_tokens, two_way)
        assert request.guidance
        self._own, self._negative = SequenceId(request.id), SequenceId(request.id, 1)
        self._prompts = {self._own: request.prompt, self._negative: request.guidance.negative_prompt}
        self._sample = sampler
        self._scale = request.guidance.scale
        self._scored: dict[SequenceId, Scores] = {}  # for the coming token
        self.scheduled.append(self._negative)

    @property
    def most_drafts(self) -> int:
        return 0

    def first_sequences(self) -> list[Sequence]:
        return [*super().first_sequences(), self._half(self._negative)]

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        if self._is_in_prompt(chunk, position):
            return super().logits_for(chunk, position)
        is_last = position == self._last_position(chunk.sequence)
        return LogitsRequest("all" if is_last else "none", Draw(alternatives=self.request.logprobs or 0))

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        if self._is_in_prompt(chunk, position):
            return super().read(chunk, position, scores)
        # An earlier position is one that this half had been scored at before the other caught up.
        if position != self._last_position(chunk.sequence) or self._event.finish_reason:
            return
        self._scored[chunk.sequence] = scores._replace(logits=scores.logits.copy())
        if len(self._scored) == 2:
            own, negative = self._scored.pop(self._own), self._scored.pop(self._negative)
            if all(self._check_finite(self._last_position(self._own), half) for half in (own, negative)):
                draw = self._draw()._replace(alternatives=None)
                self._read_last(own, *self._sample([guide(own, negative, self._scale)], [draw]))

    def end_step(self, chunks: list[Chunk]) -> StepResult:
        result = super().end_step(chunks)
        leaving = tuple(
            chunk.sequence for chunk in chunks if chunk.sequence in self._scored and len(chunks) == 1
        )
        joining = [half for half in self._prompts if half not in self.scheduled and half not in self._scored]
        self.scheduled = [half for half in self.scheduled if half not in leaving] + joining
        return result._replace(leaving=leaving, joining=tuple(map(self._half, joining)))

    def _half(self, id: SequenceId) -> Sequence:
        tokens = (*self._prompts[id], *self._tokens[len(self.request.prompt) :])
        return self._sequence(id, tokens, len(tokens) - 1)

    def _is_in_prompt(self, chunk: Chunk, position: int) -> bool:
        return chunk.sequence == self._own and position + 1 < len(self.request.prompt)

    def _last_position(self, id: SequenceId) -> int:
        return len(self._prompts[id]) + len(self._tokens) - len(self.request.prompt) - 1
