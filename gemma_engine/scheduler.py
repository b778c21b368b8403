"""Which tokens run next.

There are no phases. Each sequence's computed count chases its known tokens under one budget a step, which
covers chunked prefill, decoding, prefix hits, recomputing after preemption and checking drafts alike.
"""

import bisect
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from gemma_engine.cache.manager import CacheManager
from gemma_engine.cache.sequence import Sequence

_priority = attrgetter("priority")

LONG_STEPS = 4  # work of more steps than this is long


class Chunk(NamedTuple):
    """The part of one sequence that a step computes."""

    sequence: Sequence
    start: int
    tokens: list[int]
    read_positions: range  # whose output is wanted

    @property
    def watched_positions(self) -> range:
        end = self.start + len(self.tokens)
        return range(max(self.start, self.sequence.watch_from), end if self.sequence.watched_layers else 0)


class Scheduler:
    def __init__(self, cache: CacheManager, max_batch: int, step_tokens: int) -> None:
        self.waiting: list[Sequence] = []  # both by priority, then oldest first
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._cache = cache
        self._max_batch = max_batch
        self._step_tokens = step_tokens

    def add(self, sequence: Sequence) -> None:
        bisect.insort_right(self.waiting, sequence, key=_priority)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self._step_tokens, self.preemptions
        while budget > 0:
            if self.preemptions == preemptions:
                self._admit_at(len(chunks))
            if len(chunks) == len(self.running):
                break
            chunk = _next_chunk(self.running[len(chunks)], self._share(len(chunks), budget))
            if self._cache.reserve(chunk.sequence, chunk.start + len(chunk.tokens)):
                chunks.append(chunk)
                budget -= _cost(chunk.sequence, chunk.start + len(chunk.tokens))
            elif chunk.sequence.drafts:
                chunk.sequence.drafts = []  # a guess is not worth anyone's pages
            else:
                self._preempt_last()
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Call after the step, once its new tokens are in the sequence. Rejected drafts are forgotten."""
        sequence = chunk.sequence
        self._cache.advance(sequence, min(chunk.start + len(chunk.tokens), len(sequence.tokens) - 1))
        sequence.read_from = max(sequence.read_from, sequence.computed)
        sequence.watch_from = max(sequence.watch_from, chunk.watched_positions.stop)
        sequence.drafts = []

    def _admit_at(self, place: int) -> None:
        """Start a waiting sequence at that place in the running order, if it belongs there and fits."""
        if len(self.running) >= self._max_batch:
            return
        for sequence in self.waiting:
            if place < len(self.running) and sequence.priority >= self.running[place].priority:
                return
            cached_pages = self._cache.cached_pages(sequence)
            # Prompts that arrive together compute their common prefix once. Should the one that computes it
            # leave, this no longer holds, and the next takes over.
            if any(self._cache.will_supply(leader, sequence, cached_pages) for leader in self.running):
                continue
            if not self._cache.admit(sequence, cached_pages):
                return  # nobody overtakes it, or a long prompt might never find room
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self.waiting.remove(sequence)
            self.running.insert(place, sequence)
            return

    def _share(self, place: int, budget: int) -> int:
        """Long work leaves half of the budget to short work of its own priority that came after it."""

        def is_long(sequence: Sequence) -> bool:
            return _cost(sequence, len(sequence.tokens)) > LONG_STEPS * self._step_tokens

        ours, behind = self.running[place], chain(self.running[place + 1 :], self.waiting)
        peers = (other for other in behind if other.priority == ours.priority)
        return budget - budget // 2 if is_long(ours) and not all(map(is_long, peers)) else budget

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        sequence.drafts = []
        self._cache.release(sequence)
        bisect.insort_left(self.waiting, sequence, key=_priority)
        self.preemptions += 1


def _cost(sequence: Sequence, end: int) -> int:
    """Of computing it that far. Each layer that is watched at a position counts as one more token."""
    watched = max(0, end - max(sequence.computed, sequence.watch_from))
    return end - sequence.computed + watched * len(sequence.watched_layers)


def _next_chunk(sequence: Sequence, budget: int) -> Chunk:
    """As much as the budget pays for; but a step may overspend by one position, so that any can run."""
    start = sequence.computed
    unwatched = max(0, sequence.watch_from - start)
    count = min(budget, unwatched + max(1, (budget - unwatched) // (1 + len(sequence.watched_layers))))
    tokens = [*sequence.tokens[start : start + count], *sequence.drafts][:count]
    return Chunk(sequence, start, tokens, range(max(start, sequence.read_from), start + len(tokens)))
