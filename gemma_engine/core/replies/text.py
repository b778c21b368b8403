"""A reply of text: turns the scores of its positions into tokens, logprobs and an ending."""

import math
from array import array
from collections.abc import Mapping

import numpy as np

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.replies.base import Reply
from gemma_engine.core.sequence import Sequence
from gemma_engine.core.spans import EncodedSpans, SpanInputs
from gemma_engine.execution.head import LogitsKind, LogitsRequest
from gemma_engine.sampling import Draw, Scores, fits_shortlist, uniform
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.sampling.thinking import ThinkingBudget
from gemma_engine.types import Chunk, Request


class TextReply(Reply):
    def __init__(self, request: Request, model: LoadedModel) -> None:
        super().__init__(request, model)
        self._tokens = array("i", request.prompt + request.generated)
        card = model.card.of(request.adapter)
        model_stop_tokens = card.stop_tokens
        self._stop_tokens = request.stop_tokens.union(() if request.ignore_eos else model_stop_tokens)
        self._bias = _bias(dict(request.logit_bias))
        self._early_bias = _bias(dict(request.logit_bias) | dict.fromkeys(self._stop_tokens, -math.inf))
        self._penalties = request.penalties if request.penalties.is_on else None
        self._constraint: Constraint | None = None
        if request.grammar:
            vocabulary = model.grammar_vocabularies.of(model_stop_tokens)
            self._constraint = Constraint(vocabulary, request.grammar, request.generated)
        self._budget: ThinkingBudget | None = None
        if request.thinking_budget is not None and card.tokenizer.thoughts:
            self._budget = ThinkingBudget(card.tokenizer, request)

    @property
    def most_drafts(self) -> int:
        """A grammar's mask is known for the next position only, and a wrong guess's column is dear."""
        if self._constraint or self.request.watch or len(self.request.prompt_lengths) > 1:
            return 0
        return self._remaining - 1

    def sequences(self, soft_tokens: EncodedSpans) -> tuple[Sequence, ...]:
        spans = SpanInputs(self.request.spans, self.request, soft_tokens)
        return (self._sequence(self._own, self._tokens, self._output_from, spans, self._scope),)

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        request = self.request
        if position + 1 < len(request.prompt):
            kind: LogitsKind = "all" if request.prompt_logprobs else "none"
            return LogitsRequest(kind, Draw(alternatives=request.logprobs or 0))
        drafts = chunk.tokens[len(self._tokens) - chunk.start : position + 1 - chunk.start]
        draw = self._draw(drafts)
        is_plain = (
            request.logprobs is None
            and not (draw.bias or draw.penalties)
            and fits_shortlist(request.sampling)
        )
        return LogitsRequest("best" if is_plain else "all", draw)

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        prompt = self.request.prompt
        if self._event.finish_reason:
            return
        if position + 1 < len(prompt):
            if self.request.prompt_logprobs and self._check_finite(position, scores):
                self._event.prompt_logprobs.append(scores.logprob(prompt[position + 1]))
        # A row that was computed from a draft counts only if the draft was right.
        elif position + 1 == len(self._tokens) and chunk.token_at(position) == self._tokens[-1]:
            self._read_last(scores, scores)

    @property
    def _output_from(self) -> int:
        return self._unsent_from if self.request.prompt_logprobs else len(self._tokens) - 1

    @property
    def _remaining(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self._tokens)

    def _draw(self, drafts: tuple[int, ...] = ()) -> Draw:
        """Of the token that would follow these drafts."""
        request = self.request
        length = len(self._tokens) + len(drafts)
        history, prompt_length = self._penalised(drafts)
        return Draw(
            sampling=request.sampling,
            chance=uniform(request.seed, length - 1),
            alternatives=request.logprobs,
            bias=self._early_bias if length - len(request.prompt) < request.min_tokens else self._bias,
            penalties=self._penalties,
            history=history,
            prompt_length=prompt_length,
            allowed=self._allowed(drafts),
        )

    def _allowed(self, drafts: tuple[int, ...]) -> np.ndarray | None:
        allowed = self._constraint.allowed if self._constraint else None
        if not self._budget:
            return allowed
        return self._budget.narrow(self._model.head.drawable if allowed is None else allowed, drafts)

    def _penalised(self, drafts: tuple[int, ...]) -> "tuple[array[int] | None, int]":
        """The tokens that the penalties count, and how many of the first count only for repetition."""
        if not self._penalties:
            return None, 0
        if window := self._penalties.window:
            return (self._tokens[-window:] + array("i", drafts))[-window:], 0
        return self._tokens + array("i", drafts), len(self.request.prompt)

    def _read_last(self, scores: Scores, drawn: Scores) -> None:
        """The token is that of `drawn`, and its logprob that of `scores`."""
        if self._constraint and self._constraint.error:
            self._fail(f"the grammar could not be applied: {self._constraint.error}")
        elif self._check_finite(len(self._tokens) - 1, drawn):
            if self._remaining > 0:
                self._extend(drawn.token, scores)
            if self._remaining <= 0 and not self._event.finish_reason:
                self._event.finish_reason = "length"

    def _extend(self, token: int, scores: Scores) -> None:
        request = self.request
        event = self._event
        self._tokens.append(token)
        self.last_hidden = scores.hidden
        if self._budget:
            self._budget.advance(token)
        event.tokens.append(token)
        if request.logprobs is not None:
            event.logprobs.append(scores.logprob(token))
        if token in self._stop_tokens:
            event.finish_reason = "stop"
        elif self._constraint:
            self._constraint.advance(token)


def _bias(amounts: Mapping[int, float]) -> "tuple[array[int], array[float]] | None":
    return (array("i", amounts), array("f", amounts.values())) if amounts else None
