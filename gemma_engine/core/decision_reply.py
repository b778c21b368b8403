"""The reply to a question: a decision at the end of its prompt. Nothing is generated."""

from gemma_engine.core.reply import Reply
from gemma_engine.core.sequence import Sequence
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.readouts.codes import CodeHead
from gemma_engine.readouts.decision import decide
from gemma_engine.sampling import Scores
from gemma_engine.types import Chunk, Request


class DecisionReply(Reply):
    def __init__(self, request: Request, head: CodeHead, is_one_block: bool) -> None:
        super().__init__(request, frozenset())
        self._is_one_block = is_one_block
        assert request.question
        self._question = request.question
        self._head = head

    def first_sequences(self) -> list[Sequence]:
        return (
            [self._as_one_block(len(self.request.prompt) - 1)]
            if self._is_one_block
            else super().first_sequences()
        )

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        return LogitsRequest("all" if self._question.reports_code_mass else "none")

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        if decision := decide(self._question, self._head, scores):
            self._event.decision, self._event.finish_reason = decision, "stop"
        else:
            self._fail(f"the model's logits at position {position} are not finite")
