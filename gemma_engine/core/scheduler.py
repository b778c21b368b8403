"""Which tokens run next.

There are no phases. Each sequence's computed count chases its known tokens under one budget a step, which
covers chunked prefill, decoding, prefix hits, recomputing after preemption and checking drafts alike.
"""

import bisect
from collections.abc import Mapping
from itertools import chain
from operator import attrgetter

from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.sequence import Sequence
from gemma_engine.types import Chunk, SequenceId, StepPlan

_priority = attrgetter("priority")

LONG_STEPS = 4  # work of more steps than this is long


class Scheduler:
    def __init__(self, cache: CacheManager, max_batch: int, step_tokens: int) -> None:
        self.waiting: list[Sequence] = []  # both by priority, then oldest first
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._sequences: dict[SequenceId, Sequence] = {}
        self._cache = cache
        self._max_batch = max_batch
        self._step_tokens = step_tokens

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        bisect.insort_right(self.waiting, sequence, key=_priority)

    def remove(self, id: SequenceId) -> None:
        sequence = self._sequences.pop(id)
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence)

    def schedule(self, drafts: Mapping[SequenceId, list[int]] = {}) -> StepPlan:
        """`drafts` are guesses at the next tokens of decoding sequences, for this step to check."""
        chunks: list[Chunk] = []
        budget, preemptions, drafts = self._step_tokens, self.preemptions, dict(drafts)
        while budget > 0:
            if self.preemptions == preemptions:
                self._admit_at(len(chunks))
            if len(chunks) == len(self.running):
                break
            sequence = self.running[len(chunks)]
            guesses = drafts.pop(sequence.id, [])
            end = min(sequence.reach(self._share(len(chunks), budget)), len(sequence.tokens) + len(guesses))
            if self._cache.reserve(sequence, end):
                chunks.append(self._chunk(sequence, guesses, end))
                budget -= sequence.cost(end)
            elif not guesses:  # else try again without them: a guess is not worth anyone's pages
                self._preempt_last()
        return tuple(chunks)

    def update(self, plan: StepPlan, new_tokens: Mapping[SequenceId, list[int]]) -> None:
        """Call once the step has run. What it computed from a rejected draft is forgotten."""
        for id, tokens in new_tokens.items():
            self._sequences[id].tokens.extend(tokens)
        for chunk in plan:
            sequence = self._sequences[chunk.sequence]
            self._cache.advance(sequence, min(chunk.end, len(sequence.tokens) - 1))
            sequence.output_from = max(sequence.output_from, sequence.computed)

    def _chunk(self, sequence: Sequence, guesses: list[int], end: int) -> Chunk:
        start = sequence.computed
        tokens = (*sequence.tokens[start:end], *guesses)[: end - start]
        outputs = range(max(start, sequence.output_from), end)
        return Chunk(sequence.id, start, tokens, outputs, self._cache.page_tables(sequence))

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
            self.waiting.remove(sequence)
            self.running.insert(place, sequence)
            return

    def _share(self, place: int, budget: int) -> int:
        """Long work leaves half of the budget to short work of its own priority that came after it."""

        def is_long(sequence: Sequence) -> bool:
            return sequence.cost(len(sequence.tokens)) > LONG_STEPS * self._step_tokens

        ours, behind = self.running[place], chain(self.running[place + 1 :], self.waiting)
        peers = (other for other in behind if other.priority == ours.priority)
        return budget - budget // 2 if is_long(ours) and not all(map(is_long, peers)) else budget

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        self._cache.release(sequence)
        bisect.insort_left(self.waiting, sequence, key=_priority)
        self.preemptions += 1
