"""A reply with its workspace off. A clean twin reads each token first, and so tells what to remove there.

The reply's own sequence can go only as far as the twin has, so a token takes two steps.
"""

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.replies.text import TextReply
from gemma_engine.core.sequence import Sequence
from gemma_engine.core.spans import EncodedSpans, SpanInputs
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.lens.tap import Tap
from gemma_engine.lens.workspace import AblatingTap
from gemma_engine.sampling import Draw, Scores
from gemma_engine.types import Chunk, Request, SequenceId, TokenEvent, Watch


class AblatedReply(TextReply):
    def __init__(self, request: Request, model: LoadedModel) -> None:
        super().__init__(request, model)
        off = request.workspace_off
        assert off
        self._off = off
        self._twin = SequenceId(request.id, branch=1)
        self._clean = Tap(Watch(off.layers, 0, off.jacobian, off.strongest))
        assert model.editor
        self._ablating = AblatingTap(request.watch, self._edits, self._unsent_from, off, model.editor)
        self.taps = {self._twin: self._clean, self._own: self._ablating}
        self._spared: list[tuple[int, ...]] = []  # for each of the twin's new columns

    def sequences(self, soft_tokens: EncodedSpans) -> tuple[Sequence, ...]:
        spans = SpanInputs(self.request.spans, self.request, soft_tokens)
        twin = self._sequence(self._twin, self._tokens, 0, spans, self.request.prefix_scope)
        scope = self._scope and self._scope + repr(self._off).encode()
        own = self._sequence(self._own, self._tokens, self._output_from, spans, scope, len(self._off.layers))
        return twin, own

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        if chunk.sequence == self._twin:
            return LogitsRequest("all", Draw(alternatives=self._off.spared))
        return super().logits_for(chunk, position)

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        if chunk.sequence == self._own:
            super().read(chunk, position, scores)
        elif self._check_finite(position, scores):
            self._spared.append(tuple(scores.alternatives))
        else:
            self._spared.append(())

    def end_step(self, chunks: list[Chunk]) -> TokenEvent | None:
        for column, spared in zip(self._clean.take_columns(), self._spared, strict=True):
            self._ablating.choose(column, spared)
        self._spared = []
        return super().end_step(chunks)
