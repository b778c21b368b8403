"""A reply with its workspace off. A clean twin reads each token first, and so tells what to remove there.

The two take turns, and the one that waits repeats its last position, which changes nothing. If it is
in a step without the other, it gives up its place and pages, so that it never holds what the other needs.
"""

from gemma_engine.core.reply import Reply, StepResult
from gemma_engine.core.sequence import Sequence, Surcharge
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.lens.editor import Editor
from gemma_engine.lens.probe import Probe
from gemma_engine.lens.workspace import AblatingProbe
from gemma_engine.sampling import Draw, Scores
from gemma_engine.types import Chunk, Request, SequenceId, Watch


class AblatedReply(Reply):
    def __init__(self, request: Request, stop_tokens: frozenset[int], editor: Editor) -> None:
        super().__init__(request, stop_tokens)
        assert request.workspace_off
        self._off = off = request.workspace_off
        self._own, self._twin = SequenceId(request.id), SequenceId(request.id, 1)
        self.probe = self._ablating = AblatingProbe(request.watch, self._unsent_from, off, editor)
        self._clean = Probe(Watch(off.layers, 0, off.jacobian, off.strongest), branch=self._twin.branch)
        self._spared: list[tuple[int, ...]] = []  # for each of the twin's new columns
        self._lengths = {self._twin: len(self._tokens)}  # of the scheduled sequences
        self.scheduled = [self._twin]

    @property
    def most_drafts(self) -> int:
        return 0

    def probe_of(self, id: SequenceId) -> Probe:
        return self._clean if id == self._twin else self._ablating

    def first_sequences(self) -> list[Sequence]:
        return [self._start(self._twin)]

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        if self._is_repeat(chunk, position):
            return LogitsRequest("none")
        if chunk.sequence == self._twin:
            return LogitsRequest("all", Draw(alternatives=self._off.spared))
        return super().logits_for(chunk, position)

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        if chunk.sequence == self._own:
            super().read(chunk, position, scores)
        elif not self._is_repeat(chunk, position):
            self._spared.append(tuple(scores.alternatives) if self._check_finite(position, scores) else ())

    def end_step(self, chunks: list[Chunk]) -> StepResult:
        was_shared = len(self.scheduled) == 2
        for column, spared in zip(self._clean.take_columns(), self._spared, strict=True):
            self._ablating.choose(column, spared)
        self._spared = []
        event, length = super().end_step(chunks).event, len(self._tokens)
        turn = self._own if len(self._ablating.removed) == length else self._twin
        leaving = tuple(
            chunk.sequence for chunk in chunks if was_shared and len(chunks) == 1 and chunk.sequence != turn
        )
        new = {turn: list(self._tokens[self._lengths[turn] :])} if turn in self._lengths else {}
        self._lengths = {id: each for id, each in self._lengths.items() if id not in leaving} | {turn: length}
        self.scheduled = list(self._lengths)
        return StepResult(event, new, leaving, () if new else (self._start(turn),))

    def _is_repeat(self, chunk: Chunk, position: int) -> bool:
        if chunk.sequence == self._twin:
            return position < len(self._ablating.removed)
        return len(self.request.prompt) <= position + 1 < len(self._tokens)

    def _start(self, id: SequenceId) -> Sequence:
        """Reading a layer costs as much as a token does, and so do the edits of one."""
        request, layers = self.request, len(self._off.layers)
        if id == self._twin:
            return self._sequence(id, self._tokens, len(self._ablating.removed), Surcharge(0, layers))
        is_unscored = request.prompt_logprobs and len(self._tokens) == len(request.prompt)
        return self._sequence(
            id, self._tokens, 0 if is_unscored else len(self._tokens) - 1, Surcharge(always=layers)
        )

    def _scope(self, id: SequenceId) -> bytes | None:
        if id == self._twin:
            return self.request.prefix_scope
        return (scope := super()._scope(id)) and scope + repr(self._off).encode()
