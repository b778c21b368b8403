"""The reply of an embedding model: one vector for the whole prompt."""

import numpy as np

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.replies.base import Reply
from gemma_engine.core.sequence import Sequence
from gemma_engine.core.spans import EncodedSpans
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.readouts.embedding import embed
from gemma_engine.sampling import Scores
from gemma_engine.types import WHOLE_PROMPT, Chunk, Request


class EmbeddingReply(Reply):
    def __init__(self, request: Request, model: LoadedModel) -> None:
        super().__init__(request, model)
        assert model.card.embedder
        self._pairing = model.card.embedder.pairing
        positions = range(len(request.prompt))
        poolings = {"mean": positions, "first": positions[:1], "last": positions[-1:]}
        self._pooled = poolings[model.card.embedder.pooling]
        self._sum = np.zeros(model.runner.config.width)

    def sequences(self, soft_tokens: EncodedSpans) -> tuple[Sequence, ...]:
        is_one_block = self._model.runner.config.longest_block > 0
        return (self._prompt_only(self._pooled.start, soft_tokens, is_one_block, self._second_text_at()),)

    def take_states(self, chunk: Chunk, hidden: np.ndarray) -> range:
        outputs = chunk.outputs
        pooled = hidden[: max(0, self._pooled.stop - outputs.start)]
        # NumPy adds rows in order, so the sum does not depend on how steps cut the prompt.
        self._sum = np.vstack([self._sum, pooled]).sum(axis=0)
        return outputs[-1:] if chunk.end == len(self.request.prompt) else range(0)

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        return LogitsRequest("none")

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        mean = self._sum / len(self._pooled)
        self._event.embedding = embed(mean, self._model.dense, is_score=bool(self._pairing))
        self._event.finish_reason = "stop"
        if not self._event.embedding:
            self._fail("the model's vector is not finite: something overflowed")

    def _second_text_at(self) -> int:
        """No query can spell the separator, so the first is the true one."""
        pairing = self._pairing
        prompt = self.request.prompt
        if not (pairing and pairing.has_types and pairing.separator[0] in prompt):
            return WHOLE_PROMPT
        return prompt.index(pairing.separator[0]) + len(pairing.separator)
