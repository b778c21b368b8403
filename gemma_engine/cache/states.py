"""The group of recurrent layers, whose page is a slot with one sequence's whole state.

A state cannot be rewound, so a prefix hit needs a snapshot from that very position. One takes as much memory
as a thousand tokens' keys and values, so a sequence leaves two, where others may part from it. With a store,
it also takes one at the end of each section, which lasts long enough to be written.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.cache.group import NO_PAGE, CacheGroup
from gemma_engine.cache.layout import TOKENS_PER_SNAPSHOT, GroupLayout
from gemma_engine.cache.prefix import OPENING_TOKENS, CachedTokens
from gemma_engine.cache.sections import pages_of, sections_in, tokens_in
from gemma_engine.kernels.layout import PAGE_TOKENS, STEP_SNAPSHOTS
from gemma_engine.types import EngineOptions


@dataclass
class _Slots:
    """Those that one sequence holds."""

    own: int | None = None  # where a step leaves its state
    hit: int | None = None  # the snapshot that it starts from, until its first step
    snapshots: dict[int, int] = field(default_factory=dict)  # for the coming step to fill, by their lengths


class StateGroup(CacheGroup):
    can_rewind = False
    needs_whole_prefix = False

    def __init__(self, layout: GroupLayout, options: EngineOptions) -> None:
        self.layout = layout
        kept_tokens = options.prefix_cache_tokens
        self.allocator = PageAllocator(
            layout.pages, kept_tokens and max(2, kept_tokens // TOKENS_PER_SNAPSHOT)
        )
        self._takes_snapshots = options.prefix_cache
        self._has_store = bool(options.prefix_store)
        self._slots: dict[CachedTokens, _Slots] = {}

    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        return (self.allocator.find(sequence.page_key(index)) is not None for index in range(pages))

    def reuse(self, sequence: CachedTokens, pages: int) -> None:
        hit = self.allocator.find(sequence.page_key(pages - 1)) if pages else None
        if hit is not None:
            self.allocator.hold(hit)
        self._slots[sequence] = _Slots(hit=hit)

    def pages_to_finish(self, sequence: CachedTokens) -> int:
        return 1 if self._slots[sequence].own is None else 0

    def missing(self, sequence: CachedTokens, end: int) -> int:
        return self.pages_to_finish(sequence)

    def reserve(self, sequence: CachedTokens, end: int) -> None:
        slots = self._slots[sequence]
        if slots.own is None:
            slots.own = self.allocator.allocate()
        if not (self._takes_snapshots and sequence.shares_pages):
            return
        for length in self._wanted_snapshots(sequence, end):
            is_new = length not in slots.snapshots and self.allocator.find(_key(sequence, length)) is None
            if is_new and self.allocator.free and len(slots.snapshots) < STEP_SNAPSHOTS:
                slots.snapshots[length] = self.allocator.allocate()

    def table(self, sequence: CachedTokens) -> "array[int]":
        """A `StateTable` of kernels.h."""
        slots = self._slots[sequence]
        assert slots.own is not None
        source = slots.own if sequence.computed else NO_PAGE
        if slots.hit is not None:
            source = slots.hit
        table = array("i", [source, slots.own, sequence.computed])
        for length, slot in sorted(slots.snapshots.items()):
            table.extend([length, slot])
        for _ in range(len(slots.snapshots), STEP_SNAPSHOTS):
            table.extend([0, NO_PAGE])
        return table

    def advance(self, sequence: CachedTokens, computed: int, is_shared: bool) -> None:
        slots = self._slots[sequence]
        for length, slot in slots.snapshots.items():
            self.remember(sequence, length // PAGE_TOKENS - 1, slot)
        self._release_snapshots(slots)
        if self._has_store:
            self._demote_stored(sequence, computed)

    def release(self, sequence: CachedTokens) -> None:
        slots = self._slots.pop(sequence, _Slots())
        self._release_snapshots(slots)
        if slots.own is not None:
            self.allocator.release(slots.own)

    def sections_for(self, sections: int) -> range:
        return range(sections - 1, sections)

    def kept_of(self, section: int) -> range:
        return pages_of(section)[-1:]

    def remember(self, sequence: CachedTokens, index: int, page: int) -> None:
        sections = sections_in((index + 1) * PAGE_TOKENS)
        self.allocator.remember(
            page, sequence.page_key(index), sequence.mark(sections - 1) if sections else None
        )

    def _wanted_snapshots(self, sequence: CachedTokens, end: int) -> list[int]:
        """The lengths at which a step to `end` should take one, the most wanted first."""
        next_turn, fork = _partings(sequence)
        lengths = [next_turn, fork]
        if self._has_store:
            before_next_turn = tokens_in(sections_in(next_turn))
            is_passed = sequence.computed < before_next_turn <= end
            lengths.insert(1, before_next_turn if is_passed else tokens_in(sections_in(end)))
        return [length for length in lengths if sequence.computed < length <= end]

    def _demote_stored(self, sequence: CachedTokens, computed: int) -> None:
        """Or those that a long prompt takes for the store would push out everyone else's."""
        for sections in range(max(1, sections_in(sequence.computed) - 1), sections_in(computed) - 1):
            if tokens_in(sections) not in _partings(sequence):
                self.allocator.demote(_key(sequence, tokens_in(sections)))

    def _release_snapshots(self, slots: _Slots) -> None:
        if slots.hit is not None:
            self.allocator.release(slots.hit)
        for slot in slots.snapshots.values():
            self.allocator.release(slot)
        slots.hit = None
        slots.snapshots = {}


def _partings(sequence: CachedTokens) -> tuple[int, int]:
    next_turn = sequence.given - OPENING_TOKENS
    return next_turn - next_turn % PAGE_TOKENS, sequence.fork


def _key(sequence: CachedTokens, length: int) -> bytes:
    return sequence.page_key(length // PAGE_TOKENS - 1)
