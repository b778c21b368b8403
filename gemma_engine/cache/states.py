"""The group of recurrent layers, whose page is a slot with one sequence's whole state.

A state cannot be rewound, so a prefix hit needs a snapshot from that very position. One takes as much memory
as a thousand tokens' keys and values, so a sequence leaves at most two, where others may part from it.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.cache.group import NO_PAGE, CacheGroup
from gemma_engine.cache.layout import GroupLayout
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.kernels.layout import PAGE_TOKENS, STEP_SNAPSHOTS
from gemma_engine.types import EngineOptions

OPENING_TOKENS = 8  # at a chat's end, such as an empty thought, which its next turn leaves out
_TOKENS_PER_SNAPSHOT = 2048  # of `prefix_cache_tokens`


@dataclass
class _Slots:
    """Those that one sequence holds."""

    own: int | None = None  # where a step leaves its state
    hit: int | None = None  # the snapshot that it starts from, until its first step
    snapshots: dict[int, int] = field(default_factory=dict)  # for the coming step to fill, by their lengths


class StateGroup(CacheGroup):
    can_rewind = False

    def __init__(self, layout: GroupLayout, options: EngineOptions) -> None:
        self.layout = layout
        kept_snapshots = max(2, options.prefix_cache_tokens // _TOKENS_PER_SNAPSHOT)
        self.allocator = PageAllocator(layout.pages, kept_snapshots)
        self._takes_snapshots = options.prefix_cache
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
        partings = sequence.fork, sequence.given - OPENING_TOKENS
        for length in sorted({each - each % PAGE_TOKENS for each in partings}):
            is_passed = sequence.computed < length <= end
            if is_passed and self.allocator.free and self.allocator.find(_key(sequence, length)) is None:
                slots.snapshots[length] = self.allocator.allocate()

    def table(self, sequence: CachedTokens) -> "array[int]":
        """A `StateTable` of kernels.h."""
        slots = self._slots[sequence]
        assert slots.own is not None
        source = slots.own if sequence.computed else NO_PAGE
        if slots.hit is not None:
            source = slots.hit
        table = array("i", [source, slots.own, sequence.computed])
        for length, slot in slots.snapshots.items():
            table.extend([length, slot])
        for _ in range(len(slots.snapshots), STEP_SNAPSHOTS):
            table.extend([0, NO_PAGE])
        return table

    def advance(self, sequence: CachedTokens, computed: int, is_shared: bool) -> None:
        slots = self._slots[sequence]
        for length, slot in slots.snapshots.items():
            self.allocator.remember(slot, _key(sequence, length))
        self._release_snapshots(slots)

    def release(self, sequence: CachedTokens) -> None:
        slots = self._slots.pop(sequence, _Slots())
        self._release_snapshots(slots)
        if slots.own is not None:
            self.allocator.release(slots.own)

    def _release_snapshots(self, slots: _Slots) -> None:
        if slots.hit is not None:
            self.allocator.release(slots.hit)
        for slot in slots.snapshots.values():
            self.allocator.release(slot)
        slots.hit = None
        slots.snapshots = {}


def _key(sequence: CachedTokens, length: int) -> bytes:
    return sequence.page_key(length // PAGE_TOKENS - 1)
