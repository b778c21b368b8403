"""A guided reply: a second sequence, from the negative prompt, gets every token of the first."""

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.replies.text import TextReply
from gemma_engine.core.sequence import Sequence
from gemma_engine.core.spans import EncodedSpans, SpanInputs
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.lens.tap import Tap
from gemma_engine.sampling import Draw, Scores
from gemma_engine.sampling.guidance import guide
from gemma_engine.types import Chunk, Request, SequenceId


class GuidedReply(TextReply):
    def __init__(self, request: Request, model: LoadedModel) -> None:
        super().__init__(request, model)
        assert request.guidance
        self._guidance = request.guidance
        self._negative = SequenceId(request.id, branch=1)
        if request.interventions:
            self.taps[self._negative] = Tap(None, self._edits)
        # For the coming token. The shorter prompt's scores wait here until the longer one has been read.
        self._scores: dict[SequenceId, Scores] = {}

    def sequences(self, soft_tokens: EncodedSpans) -> tuple[Sequence, ...]:
        tokens = self._guidance.negative_prompt + self.request.generated
        spans = SpanInputs(self._guidance.spans, self.request, soft_tokens)
        negative = self._sequence(self._negative, tokens, len(tokens) - 1, spans, self._scope)
        return *super().sequences(soft_tokens), negative

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        if self._is_in_prompt(chunk, position):
            return super().logits_for(chunk, position)
        if not self._is_last(chunk, position):
            return LogitsRequest("none")
        return LogitsRequest("all", Draw(alternatives=self.request.logprobs or 0))

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        if self._is_in_prompt(chunk, position):
            super().read(chunk, position, scores)
        elif self._is_last(chunk, position) and not self._event.finish_reason:
            # The head writes its next rows over these logits.
            self._scores[chunk.sequence] = scores._replace(logits=scores.logits.copy())
            if len(self._scores) == 2:
                self._read_both(self._scores.pop(self._own), self._scores.pop(self._negative))

    def _read_both(self, own: Scores, negative: Scores) -> None:
        position = len(self._tokens) - 1
        if self._check_finite(position, own) and self._check_finite(position, negative):
            guided = guide(own, negative, self._guidance.scale)
            (drawn,) = self._model.head.sample([guided], [self._draw()._replace(alternatives=None)])
            self._read_last(own, drawn)

    def _is_in_prompt(self, chunk: Chunk, position: int) -> bool:
        return chunk.sequence == self._own and position + 1 < len(self.request.prompt)

    def _is_last(self, chunk: Chunk, position: int) -> bool:
        """The negative sequence has no other outputs, but the lens may want those of a resumed reply."""
        return chunk.sequence == self._negative or position + 1 == len(self._tokens)
