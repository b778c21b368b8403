"""One request inside the engine: turns the scores of its positions into tokens, logprobs and an ending."""

from collections.abc import Collection

import numpy as np

from gemma_engine.cache.sequence import Sequence
from gemma_engine.model.head import Want
from gemma_engine.sampling import Scores, adjustments, draw, fits_shortlist, uniform
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.scheduler import Scheduler
from gemma_engine.spec import Column, Logprob, Request, TokenEvent


class Reply:
    """`readouts` has the other kinds."""

    def __init__(self, request: Request, stop_tokens: frozenset[int]) -> None:
        self.request = request
        self.sequence = self._sequence_after(request.prompt)
        self.sequences = [self.sequence]  # those that the scheduler should hold
        # An earlier attempt has sent all that it read before its last token.
        unsent_from = self.sequence.read_from if request.generated else 0
        if request.watch:
            self.sequence.watch(request.watch.layers, max(unsent_from, request.watch.first_position))
        if request.prompt_logprobs:
            self.sequence.read_from = unsent_from
        self.constraint: Constraint | None = None
        self._stop_tokens = frozenset() if request.ignore_eos else stop_tokens
        self._adjustments = adjustments(request, sorted(self._stop_tokens))
        self._event = TokenEvent(request.id)
        self._draft_failed = False

    @property
    def remaining(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.sequence.tokens)

    @property
    def most_drafts(self) -> int:
        """A grammar's mask is known for the next position only, and a wrong guess's column is dear."""
        decoding = self.sequence.computed == len(self.sequence.tokens) - 1
        return self.remaining - 1 if decoding and not (self.constraint or self.request.watch) else 0

    def want(self, sequence: Sequence, position: int) -> Want:
        request = self.request
        if position + 1 < len(request.prompt):
            return Want("all" if request.prompt_logprobs else "hidden")
        is_plain = request.logprobs is None and not self._adjustments and fits_shortlist(request.sampling)
        return Want("best" if is_plain else "all", self.constraint.allowed if self.constraint else None)

    def add_column(self, column: Column) -> None:
        self._event.columns.append(column)

    def read(self, sequence: Sequence, position: int, scores: Scores) -> None:
        """Take the scores that follow `position`. A step's positions come in order."""
        if self._event.finish_reason or self._draft_failed:
            return
        if position + 1 < len(self.request.prompt) and not self.request.prompt_logprobs:
            return  # only the lens reads it
        if self.constraint and self.constraint.error:
            self._fail(f"the grammar could not be applied: {self.constraint.error}")
        elif not self._are_finite(scores):
            self._fail(f"the model's logits at position {position} are not finite")
        elif position + 1 < len(self.request.prompt):
            self._event.prompt_logprobs.append(self._logprob(scores, self.request.prompt[position + 1]))
        elif position + 1 == len(sequence.tokens):
            self._extend(position, scores)

    def regroup(self, scheduler: Scheduler, stepped: Collection[Sequence]) -> None:
        """After a step, a reply with several sequences may change which of them the scheduler holds."""

    def take_event(self) -> TokenEvent | None:
        """What the step produced. Prompt logprobs and columns gather until a token can go with them."""
        event, self._draft_failed = self._event, False
        if not (event.tokens or event.finish_reason):
            return None
        event.cached_tokens = min(self.sequence.cached_tokens or 0, len(self.request.prompt))
        self._event = TokenEvent(event.request_id)
        return event

    def _sequence_after(self, prompt: tuple[int, ...]) -> Sequence:
        request, tokens = self.request, prompt + self.request.generated
        return Sequence(request.id, tokens, len(tokens) - 1, request.priority, request.cache_scope)

    def _extend(self, position: int, scores: Scores) -> None:
        request, sequence, event = self.request, self.sequence, self._event
        if self.remaining > 0:
            token = draw(self._adjusted(scores), request.sampling, uniform(request.seed, position))
            # The next row was computed from the draft, so it counts only if the draft was right.
            self._draft_failed = sequence.drafts[len(event.tokens) :][:1] != [token]
            sequence.tokens.append(token)
            event.tokens.append(token)
            if request.logprobs is not None:
                event.logprobs.append(self._logprob(scores, token))
            if token in self._stop_tokens:
                event.finish_reason = "stop"
            elif self.constraint:
                self.constraint.advance([token])
        if self.remaining <= 0 and not event.finish_reason:
            event.finish_reason = "length"

    def _are_finite(self, scores: Scores) -> bool:
        return scores.are_finite()

    def _adjusted(self, scores: Scores) -> Scores:
        if scores.tokens is not None or not (self._adjustments or self.constraint):
            return scores  # a shortlist is masked already
        logits = scores.logits.copy()
        for adjust in self._adjustments:
            adjust(logits, np.array(self.sequence.tokens))
        if self.constraint:
            bits = np.unpackbits(self.constraint.allowed.view(np.uint8), count=len(logits), bitorder="little")
            logits[bits == 0] = -np.inf
        return Scores(logits)

    def _fail(self, reason: str) -> None:
        self._event.finish_reason, self._event.error = "error", reason

    def _logprob(self, scores: Scores, token: int) -> Logprob:
        return scores.logprob(token, self.request.logprobs or 0)
