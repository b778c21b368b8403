"""Which span is encoded between steps, and the soft tokens of those that are finished."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gemma_engine.cache.store import PrefixStore
from gemma_engine.cache.store.soft_tokens import load_soft_tokens, save_soft_tokens
from gemma_engine.cache.store.store import LEAST_PATIENCE_S
from gemma_engine.core.sequence import SequenceGroup
from gemma_engine.core.turns import Turns
from gemma_engine.execution.tower_runner import Encoding, TowerRunners
from gemma_engine.types import Clip, Medium, Span, View

_LEAST_SECONDS = 1e-6
_MOST_SLICES = 8  # between two looks at the clock


class _Awaited(NamedTuple):
    """A span that a sequence has come to."""

    span: Span
    medium: Medium
    adapter: int
    flex: bool
    owner: str
    number: int  # among the spans of that sequence


@dataclass
class _Begun:
    """A span is read from the store, or else decoded and then encoded. Other threads do the first two."""

    stored: "Future[np.ndarray | None] | None" = None
    deadline: float = 0.0  # for the store
    decoded: "Future[View] | None" = None
    encoding: Encoding | None = None


class SpanEncoder:
    def __init__(
        self, towers: TowerRunners, kept_tokens: int, clock: Callable[[], float], store: PrefixStore | None
    ) -> None:
        """Beyond those that are about to be read, it keeps that many soft tokens of earlier spans."""
        self.soft_tokens: OrderedDict[bytes, np.ndarray] = OrderedDict()  # by digest, the latest used last
        self.num_encoded = 0
        self._towers = towers
        self._kept_tokens = kept_tokens
        self._clock = clock
        self._store = store
        self._decoder = ThreadPoolExecutor(1, "images")
        self._begun: dict[bytes, _Begun] = {}  # one at most, which bounds the memory
        self._slice_seconds = math.inf
        self._turns = Turns()  # by soft tokens

    @property
    def futures(self) -> list[Future]:
        """What it cannot go on without."""
        begun = (each for each in self._begun.values() if not each.encoding)
        return [future for each in begun if (future := each.stored or each.decoded)]

    def work(self, running: Collection[SequenceGroup], seconds: float) -> None:
        """For about so long, and for one slice at least, unless it must wait for another thread."""
        self._evict(running)
        awaited = min(_awaited(running), key=self._turn, default=None)
        if awaited is None:
            self._begun = {}
            return
        digest = awaited.span.digest
        if digest not in self._begun:
            self._begun = {digest: self._begin(awaited)}
            self._turns.charge(awaited.owner, awaited.span.stop - awaited.span.start)
        begun = self._begun[digest]
        soft_tokens = self._take_stored(begun)
        if soft_tokens is None and not begun.stored:
            soft_tokens = self._encode(awaited, begun, seconds)
        if soft_tokens is not None:
            self.soft_tokens[digest] = soft_tokens
            self._begun = {}

    def _begin(self, awaited: _Awaited) -> _Begun:
        if not self._store or self._store.is_resting:
            return _Begun()
        stored = load_soft_tokens(self._store, awaited.adapter, awaited.span, self._towers.output_width)
        return _Begun(stored, self._clock() + LEAST_PATIENCE_S)

    def _take_stored(self, begun: _Begun) -> np.ndarray | None:
        if not (self._store and (stored := begun.stored)):
            return None
        if stored.done():
            begun.stored = None
            return stored.result()
        if self._clock() > begun.deadline:
            begun.stored = None
            self._store.give_up_waiting()
        return None

    def _encode(self, awaited: _Awaited, begun: _Begun, seconds: float) -> np.ndarray | None:
        if not begun.encoding:
            if not (medium := self._decoded(awaited.medium, begun)):
                return None
            begun.encoding = self._towers.begin(medium)
            self._slice_seconds = math.inf
        soft_tokens = self._advance(begun.encoding, seconds)
        if soft_tokens is not None:
            self.num_encoded += 1
            if self._store:
                save_soft_tokens(self._store, awaited.adapter, awaited.span, soft_tokens)
        return soft_tokens

    def _decoded(self, medium: Medium, begun: _Begun) -> View | Clip | None:
        if isinstance(medium, View | Clip):
            return medium
        begun.decoded = begun.decoded or self._decoder.submit(medium.decode)
        return begun.decoded.result() if begun.decoded.done() else None

    def _turn(self, awaited: _Awaited) -> tuple[bool, bool, float, int]:
        """Owners, and then sequences, take turns by spans, so that one with dozens holds up no other."""
        is_new = awaited.span.digest not in self._begun
        return awaited.flex, is_new, self._turns.had(awaited.owner), awaited.number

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
            if not (inputs := sequence.span_inputs):
                continue
            span = inputs.next_unencoded(sequence.computed)
            if span and span.start <= sequence.computed:
                number = sequence.spans.index(span)
                medium = inputs.media[span]
                awaited.append(_Awaited(span, medium, sequence.adapter, group.flex, group.owner, number))
    return awaited
