"""Which tokens run next.

Each sequence's computed count chases its known tokens under one budget a step, which covers chunked prefill,
decoding, prefix hits, recomputing after preemption and checking drafts alike. Streams are served first.
"""

import bisect
from collections.abc import Container, Mapping
from itertools import chain
from operator import attrgetter

from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.budget import Budget, Pacer
from gemma_engine.core.sequence import Sequence
from gemma_engine.types import Chunk, SequenceId, StepPlan

_rank = attrgetter("flex", "priority")

LONG_STEPS = 4  # work of more steps than this is long


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        max_batch: int,
        step_tokens: int,
        pacer: Pacer | None = None,
        encoded: Container[bytes] = (),
    ) -> None:
        """`encoded` has the digests of the images that can be read by now."""
        self.waiting: list[Sequence] = []  # both by rank, then oldest first
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.budget = Budget(step_tokens)  # of the latest step
        self._chunks: dict[Sequence, Chunk] = {}  # likewise
        self._sequences: dict[SequenceId, Sequence] = {}
        self._cache, self._encoded = cache, encoded
        self._max_batch, self._step_tokens, self._pacer = max_batch, step_tokens, pacer

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        bisect.insort_right(self.waiting, sequence, key=_rank)

    def remove(self, id: SequenceId) -> None:
        sequence = self._sequences.pop(id)
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence)

    def schedule(self, drafts: Mapping[SequenceId, list[int]] = {}) -> StepPlan:
        """`drafts` are guesses at the next tokens of decoding sequences, for this step to check."""
        self._chunks, self.budget, preemptions = {}, Budget(self._step_tokens, self._pacer), self.preemptions
        # They all fit, since each began in a step that held the others. Only the last may overspend.
        streams = sorted((s for s in self.running if s.is_decoding), key=lambda s: s.cost(len(s.tokens)))
        for sequence in (stream for stream in streams if not stream.flex):
            self._advance(sequence, drafts.get(sequence.id, []))
        if self._chunks:
            self.budget.keep_pace()
        prompts = (each for each in chain(self.running, self.waiting) if each not in streams)
        with self.budget.share(1 if all(prompt.flex for prompt in prompts) else 1 / 4):
            for sequence in (stream for stream in streams if stream.flex):
                self._advance(sequence, drafts.get(sequence.id, []))
        for place in range(self._max_batch):
            if self.budget and self.preemptions == preemptions:
                self._admit_at(place)
            if not self.budget or place >= len(self.running):
                break
            if self.running[place] not in streams:
                with self.budget.share(1 / 2 if self._holds_others_up(place) else 1):
                    self._advance(self.running[place], [])
        return tuple(self._chunks.values())

    def update(self, plan: StepPlan, new_tokens: Mapping[SequenceId, list[int]]) -> None:
        """Call once the step has run. What it computed from a rejected draft is forgotten."""
        for id, tokens in new_tokens.items():
            self._sequences[id].tokens.extend(tokens)
        for chunk in plan:
            sequence = self._sequences[chunk.sequence]
            self._cache.advance(sequence, min(chunk.end, len(sequence.tokens) - 1))
            sequence.output_from = max(sequence.output_from, sequence.computed)

    def _advance(self, sequence: Sequence, guesses: list[int]) -> None:
        while self.budget and sequence in self.running:
            start = sequence.computed
            end = min(self.budget.reach(sequence), len(sequence.tokens) + len(guesses))
            if image := sequence.awaited(self._encoded):
                end = min(end, image.start)
            if self._cache.reserve(sequence, end):
                if end <= start:
                    return None
                tokens = (*sequence.tokens[start:end], *guesses)[: end - start]
                outputs = range(max(start, sequence.output_from), end)
                tables = self._cache.page_tables(sequence)
                self._chunks[sequence] = Chunk(
                    sequence.id,
                    start,
                    tokens,
                    outputs,
                    tables,
                    sequence.blocks,
                    sequence.images_within(start, end),
                )
                return self.budget.spend(sequence, end)
            if not guesses:
                self._preempt_last()
            guesses = []  # which are not worth anyone's pages

    def _admit_at(self, place: int) -> None:
        """Start a waiting sequence at that place in the running order, if it belongs there and fits."""
        for sequence in self.waiting:
            if place < len(self.running) and _rank(sequence) >= _rank(self.running[place]):
                return
            # Prompts that arrive together compute their common prefix once.
            if self._cache.awaits(sequence, (each for each in self.running if each.flex <= sequence.flex)):
                continue
            while len(self.running) >= self._max_batch or not self._cache.admit(sequence):
                if place == len(self.running) or self.running[-1].flex <= sequence.flex:
                    return  # nobody overtakes it, or a long prompt might never find room
                self._preempt_last()
            self.waiting.remove(sequence)
            self.running.insert(place, sequence)
            return

    def _holds_others_up(self, place: int) -> bool:
        """Whether it is long, and a short prompt of its own tier is behind it."""

        def is_long(sequence: Sequence) -> bool:
            return sequence.cost(len(sequence.tokens)) > LONG_STEPS * self._step_tokens

        ours, behind = self.running[place], chain(self.running[place + 1 :], self.waiting)
        peers = (other for other in behind if other.flex == ours.flex and other not in self._chunks)
        return is_long(ours) and not all(map(is_long, peers))

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        self._chunks.pop(sequence, None)
        self._cache.release(sequence)
        bisect.insort_left(self.waiting, sequence, key=_rank)
        self.preemptions += 1
