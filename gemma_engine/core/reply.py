"""One request inside the engine: turns the scores of its positions into tokens, logprobs and an ending.

A reply changes nothing but itself. It says what a step meant in a `StepResult`, which the engine applies.
"""

import math
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemma_engine.core.sequence import Sequence, Surcharge
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.lens.probe import Probe
from gemma_engine.sampling import Draw, Scores, fits_shortlist, uniform
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.types import Chunk, Request, SequenceId, TokenEvent


class StepResult(NamedTuple):
    event: TokenEvent | None
    new_tokens: Mapping[SequenceId, list[int]]
    leaving: tuple[SequenceId, ...] = ()  # the scheduler
    joining: tuple[Sequence, ...] = ()


class Reply:
    def __init__(self, request: Request, stop_tokens: frozenset[int], two_way: bool = False) -> None:
        """With `two_way`, the soft tokens of each view see each other both ways."""
        self.request, self._two_way = request, two_way
        self.scheduled = [SequenceId(request.id)]  # the sequences that the scheduler should hold
        self.constraint: Constraint | None = None
        self.state: np.ndarray | None = None  # the head's input from which its last token was drawn
        self._tokens = array("i", request.prompt + request.generated)
        # An earlier attempt has sent all that it read before its last token.
        self._unsent_from = len(self._tokens) - 1 if request.generated else 0
        self.probe = (
            Probe(request.watch, self._unsent_from) if request.watch or request.interventions else None
        )
        self._stop_tokens = request.stop_tokens.union(() if request.ignore_eos else stop_tokens)
        self._bias = _bias(dict(request.logit_bias))
        self._early_bias = _bias(dict(request.logit_bias) | dict.fromkeys(self._stop_tokens, -math.inf))
        self._penalties = request.penalties if request.penalties.is_on else None
        self._event = TokenEvent(request.id)
        self._cached_tokens: int | None = None

    @property
    def most_drafts(self) -> int:
        """A grammar's mask is known for the next position only, and a wrong guess's column is dear."""
        return 0 if self.constraint or self.request.watch else self._remaining - 1

    def probe_of(self, id: SequenceId) -> Probe | None:
        return self.probe

    def first_sequences(self) -> list[Sequence]:
        """For the scheduler, one for each of `scheduled`."""
        output_from = self._unsent_from if self.request.prompt_logprobs else len(self._tokens) - 1
        return [self._sequence(self.scheduled[0], self._tokens, output_from)]

    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        request = self.request
        if position + 1 < len(request.prompt):
            return LogitsRequest(
                "all" if request.prompt_logprobs else "none", Draw(alternatives=request.logprobs or 0)
            )
        draw = self._draw(chunk.tokens[len(self._tokens) - chunk.start : position + 1 - chunk.start])
        is_plain = (
            request.logprobs is None
            and not (draw.bias or draw.penalties)
            and fits_shortlist(request.sampling)
        )
        return LogitsRequest("best" if is_plain else "all", draw)

    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        """Take the scores that follow `position`. A step's positions come in order."""
        prompt = self.request.prompt
        if self._event.finish_reason:
            return
        if position + 1 < len(prompt):
            if self.request.prompt_logprobs and self._check_finite(position, scores):
                self._event.prompt_logprobs.append(scores.logprob(prompt[position + 1]))
        # A row that was computed from a draft counts only if the draft was right.
        elif position + 1 == len(self._tokens) and chunk.token_at(position) == self._tokens[-1]:
            self._read_last(scores, scores)

    def end_step(self, chunks: list[Chunk]) -> StepResult:
        """Call after reading all its `chunks`. The rest of an event gathers until a token can go with it."""
        event = self._event
        if self._cached_tokens is None:  # a sequence's first chunk starts where the prefix cache left off
            self._cached_tokens = next((chunk.start for chunk in chunks if not chunk.sequence.branch), None)
        if not (event.tokens or event.finish_reason):
            return StepResult(None, {})
        event.cached_tokens = min(self._cached_tokens or 0, len(self.request.prompt))
        event.columns = self.probe.take_columns() if self.probe else []
        self._event = TokenEvent(event.request_id)
        return StepResult(event, dict.fromkeys(self.scheduled, event.tokens))

    @property
    def _remaining(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self._tokens)

    def _sequence(
        self, id: SequenceId, tokens: Iterable[int], output_from: int, surcharge: Surcharge = Surcharge()
    ) -> Sequence:
        request, scope = self.request, self._scope(id)
        if self.probe and request.watch and not id.branch:
            # A watched layer goes through the head, as a token does.
            surcharge = surcharge._replace(start=self.probe.next_position, tokens=len(request.watch.layers))
            output_from = min(output_from, surcharge.start)
        given = request.guidance.images if id.branch and request.guidance else request.images
        # How soon an answer comes must not tell which pictures another client has sent.
        images = tuple(replace(each, digest=each.digest + request.cache_scope) for each in given)
        blocks = tuple(range(each.start, each.stop) for each in images if self._two_way)
        return Sequence(
            id, tokens, output_from, request.priority, scope, surcharge, request.flex, blocks, images
        )

    def _scope(self, id: SequenceId) -> bytes | None:
        """An edited sequence's keys and values are not those that its tokens name."""
        return None if self.request.interventions else self.request.prefix_scope

    def _as_one_block(self, output_from: int) -> Sequence:
        """All of its prompt sees all the rest, so no page of it could serve another."""
        request, blocks = self.request, (range(len(self.request.prompt)),)
        return Sequence(
            self.scheduled[0],
            request.prompt,
            output_from,
            request.priority,
            None,
            flex=request.flex,
            blocks=blocks,
        )

    def _draw(self, drafts: tuple[int, ...] = ()) -> Draw:
        """Of the token that would follow these drafts."""
        request, length = self.request, len(self._tokens) + len(drafts)
        history, prompt_length = self._penalised(drafts)
        return Draw(
            sampling=request.sampling,
            chance=uniform(request.seed, length - 1),
            alternatives=request.logprobs,
            bias=self._early_bias if length - len(request.prompt) < request.min_tokens else self._bias,
            penalties=self._penalties,
            history=history,
            prompt_length=prompt_length,
            allowed=self.constraint.allowed if self.constraint else None,
        )

    def _penalised(self, drafts: tuple[int, ...]) -> "tuple[array[int] | None, int]":
        """The tokens that the penalties count, and how many of the first count only for repetition."""
        if not self._penalties:
            return None, 0
        if window := self._penalties.window:
            return (self._tokens[-window:] + array("i", drafts))[-window:], 0
        return self._tokens + array("i", drafts), len(self.request.prompt)

    def _read_last(self, scores: Scores, drawn: Scores) -> None:
        """The token is that of `drawn`, and its logprob that of `scores`."""
        if self.constraint and self.constraint.error:
            self._fail(f"the grammar could not be applied: {self.constraint.error}")
        elif self._check_finite(len(self._tokens) - 1, drawn):
            if self._remaining > 0:
                self._extend(drawn.token, scores)
            if self._remaining <= 0 and not self._event.finish_reason:
                self._event.finish_reason = "length"

    def _extend(self, token: int, scores: Scores) -> None:
        request, event = self.request, self._event
        self._tokens.append(token)
        self.state = scores.hidden
        event.tokens.append(token)
        if request.logprobs is not None:
            event.logprobs.append(scores.logprob(token))
        if token in self._stop_tokens:
            event.finish_reason = "stop"
        elif self.constraint:
            self.constraint.advance([token])

    def _check_finite(self, position: int, scores: Scores) -> bool:
        if not scores.is_finite:
            self._fail(f"the model's logits at position {position} are not finite: something overflowed")
        return scores.is_finite

    def _fail(self, reason: str) -> None:
        self._event.finish_reason, self._event.error = "error", reason


def _bias(amounts: Mapping[int, float]) -> "tuple[array[int], array[float]] | None":
    return (array("i", amounts), array("f", amounts.values())) if amounts else None
