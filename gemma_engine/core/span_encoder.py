"""Which span is encoded between steps, and the soft tokens of those that are finished."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from gemma_engine.core.sequence import SequenceGroup
from gemma_engine.execution.tower_runner import Encoding, TowerRunner
from gemma_engine.types import Span, View

_LEAST_SECONDS = 1e-6
_MOST_SLICES = 8  # between two looks at the clock


class _Awaited(NamedTuple):
    """A span that a sequence has come to."""

    span: Span
    view: View
    flex: bool
    number: int  # among the spans of that sequence


class SpanEncoder:
    def __init__(self, runner: TowerRunner, kept_tokens: int, clock: Callable[[], float]) -> None:
        """Beyond those that are about to be read, it keeps that many soft tokens of earlier spans."""
        self.soft_tokens: OrderedDict[bytes, np.ndarray] = OrderedDict()  # by digest, the latest used last
        self.num_encoded = 0
        self._runner = runner
        self._kept_tokens = kept_tokens
        self._clock = clock
        self._begun: dict[bytes, Encoding] = {}  # one at most, which bounds the memory
        self._slice_seconds = math.inf

    def work(self, running: Collection[SequenceGroup], seconds: float) -> None:
        """For about so long, and for one slice at least."""
        self._evict(running)
        awaited = min(_awaited(running), key=self._turn, default=None)
        if awaited is None:
            self._begun = {}
            return
        digest = awaited.span.digest
        if digest not in self._begun:
            self._begun = {digest: Encoding(self._runner, awaited.view)}
            self._slice_seconds = math.inf
        soft_tokens = self._advance(self._begun[digest], seconds)
        if soft_tokens is not None:
            self.soft_tokens[digest] = soft_tokens
            self.num_encoded += 1
            self._begun = {}

    def _turn(self, awaited: _Awaited) -> tuple[bool, bool, int]:
        """Sequences of a tier take turns by spans, so that one with dozens holds up no other for long."""
        return awaited.flex, awaited.span.digest not in self._begun, awaited.number

    def _advance(self, encoding: Encoding, seconds: float) -> np.ndarray | None:
        now = self._clock()
        deadline = now + seconds
        while True:
            # Half of what is left at a time, since the first and last passes are the quicker.
            fitting = int((deadline - now) / self._slice_seconds / 2)
            slices = max(1, min(fitting, _MOST_SLICES))
            started = now
            soft_tokens = encoding.advance(slices)
            now = self._clock()
            self._slice_seconds = max(_LEAST_SECONDS, (now - started) / slices)
            if soft_tokens is not None or now + self._slice_seconds > deadline:
                return soft_tokens

    def _evict(self, running: Collection[SequenceGroup]) -> None:
        sequences = (sequence for group in running for sequence in group.sequences)
        unread = {span.digest for each in sequences for span in each.spans if span.stop > each.computed}
        for digest in list(self.soft_tokens):
            if digest in unread:
                self.soft_tokens.move_to_end(digest)
        spare = [digest for digest in self.soft_tokens if digest not in unread]
        num_tokens = sum(len(self.soft_tokens[digest]) for digest in spare)
        for digest in spare:
            if num_tokens > self._kept_tokens:
                num_tokens -= len(self.soft_tokens.pop(digest))


def _awaited(running: Collection[SequenceGroup]) -> list[_Awaited]:
    awaited = []
    for group in running:
        for sequence in group.sequences:
            inputs = sequence.span_inputs
            if (
                inputs
                and (span := inputs.next_unencoded(sequence.computed))
                and span.start <= sequence.computed
            ):
                awaited.append(_Awaited(span, inputs.media[span], group.flex, sequence.spans.index(span)))
    return awaited
