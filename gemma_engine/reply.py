"""One request inside the engine: turns the scores of its positions into tokens, logprobs and an ending."""

from collections.abc import Collection

import numpy as np

from gemma_engine.cache.sequence import Sequence
from gemma_engine.model.head import Want
from gemma_engine.sampling import Scores, adjustments, draw, fits_shortlist, uniform
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.scheduler import Scheduler
from gemma_engine.spec import Logprob, Request, TokenEvent


class Reply:
    """`readouts` has the other kinds."""

    def __init__(self, request: Request, stop_tokens: frozenset[int]) -> None:
        tokens = request.prompt + request.generated
        read_from = 0 if request.prompt_logprobs else len(tokens) - 1
        self.sequence = Sequence(request.id, tokens, read_from, request.priority, request.cache_scope)
        self.sequences = [self.sequence]  # those that the scheduler should hold
        self.constraint: Constraint | None = None
        self._request = request
        self._stop_tokens = frozenset() if request.ignore_eos else stop_tokens
        self._adjustments = adjustments(request, sorted(self._stop_tokens))
        self._event = TokenEvent(request.id)
        self._draft_failed = False

    @property
    def remaining(self) -> int:
        return len(self._request.prompt) + self._request.max_tokens - len(self.sequence.tokens)

    @property
    def most_drafts(self) -> int:
        """A grammar's mask is known for the next position only."""
        decoding = self.sequence.computed == len(self.sequence.tokens) - 1
        return self.remaining - 1 if decoding and not self.constraint else 0

    def want(self, position: int) -> Want:
        request = self._request
        reports = position + 1 < len(request.prompt) or request.logprobs is not None
        all_logits = reports or bool(self._adjustments) or not fits_shortlist(request.sampling)
        return Want("all" if all_logits else "best", self.constraint.allowed if self.constraint else None)

    def read(self, sequence: Sequence, position: int, scores: Scores) -> None:
        """Take the scores that follow `position`. A step's positions come in order."""
        if self._event.finish_reason or self._draft_failed:
            return
        if self.constraint and self.constraint.error:
            self._fail(f"the grammar could not be applied: {self.constraint.error}")
        elif not self._are_finite(scores):
            self._fail(f"the model's logits at position {position} are not finite")
        elif position + 1 < len(self._request.prompt):
            self._event.prompt_logprobs.append(self._logprob(scores, self._request.prompt[position + 1]))
        elif position + 1 == len(sequence.tokens):
            self._extend(position, scores)

    def regroup(self, scheduler: Scheduler, stepped: Collection[Sequence]) -> None:
        """After a step, a reply with several sequences may change which of them the scheduler holds."""

    def take_event(self) -> TokenEvent | None:
        """What the step produced. Prompt logprobs gather until there is something to send them with."""
        event, self._draft_failed = self._event, False
        if not (event.tokens or event.finish_reason):
            return None
        event.cached_tokens = min(self.sequence.cached_tokens or 0, len(self._request.prompt))
        self._event = TokenEvent(event.request_id)
        return event

    def _extend(self, position: int, scores: Scores) -> None:
        request, sequence, event = self._request, self.sequence, self._event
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
        return scores.logprob(token, self._request.logprobs or 0)
