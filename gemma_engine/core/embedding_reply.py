"""The reply of an embedding model: one vector for the whole prompt."""

import numpy as np

from gemma_engine.core.reply import Reply
from gemma_engine.core.sequence import Sequence
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.readouts.embedding import DenseLayer, embed
from gemma_engine.sampling import Scores
from gemma_engine.types import Chunk, Embedder, Request


class EmbeddingReply(Reply):
    def __init__(
        self, request: Request, embedder: Embedder, dense: list[DenseLayer], is_bidirectional: bool
    ) -> None:
        super().__init__(request, frozenset())
        length = len(request.prompt)
        self._pooled = {"mean": range(length), "first": range(1), "last": range(length - 1, length)}[
            embedder.pooling
        ]
        self._is_bidirectional = is_bidirectional
        self._dense = dense
        self._sum = np.zeros(1)  # a row at a time, so that it does not depend on how steps cut the prompt

    def first_sequences(self) -> list[Sequence]:
        if self._is_bidirectional:
            return [self._as_one_block(self._pooled.start)]
        return [self._sequence(self.scheduled[0], self.request.prompt, self._pooled.start)]

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        return LogitsRequest("none")

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        if position in self._pooled and scores.hidden is not None:
            self._sum = self._sum + scores.hidden
        if position == len(self.request.prompt) - 1:
            self._event.embedding, self._event.finish_reason = (
                embed(self._sum / len(self._pooled), self._dense),
                "stop",
            )
            if not self._event.embedding:
                self._fail("the model's vector is not finite: something overflowed")
