"""The reply to a question: a decision at the end of its prompt. Nothing is generated."""

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.replies.base import Reply
from gemma_engine.core.sequence import Sequence
from gemma_engine.core.spans import EncodedSpans
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.readouts.codes import CodeHead
from gemma_engine.readouts.decision import decide
from gemma_engine.sampling import Scores
from gemma_engine.types import Chunk, Request


class DecisionReply(Reply):
    def __init__(self, request: Request, model: LoadedModel) -> None:
        super().__init__(request, model)
        assert request.question
        self._question = request.question
        self._head = model.code_head
        if tokens := list(request.question.tokens):
            self._head = CodeHead(tokens, model.head.rows(tokens), logit_cap=model.runner.config.logit_cap)

    def sequences(self, soft_tokens: EncodedSpans) -> tuple[Sequence, ...]:
        is_one_block = self._model.card.only_decides and self._model.runner.config.longest_block > 0
        return (self._prompt_only(len(self.request.prompt) - 1, soft_tokens, is_one_block),)

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        return LogitsRequest("all" if self._question.reports_code_mass else "none")

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        self._event.decision = decide(self._question, self._head, scores)
        self._event.finish_reason = "stop"
        if not self._event.decision:
            self._fail(f"the model's logits at position {position} are not finite")
