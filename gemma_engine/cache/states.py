"""The group of recurrent layers, whose page is a slot with one sequence's whole state.

A state cannot be rewound, so a prefix hit needs a snapshot from that very position. One takes as much memory
as a thousand tokens' keys and values, so a sequence leaves at most two, where others may part from it.
"""

from array import array
from collections.abc import Iterator

from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.cache.groups import NO_PAGE, CacheGroup
from gemma_engine.cache.layout import GroupLayout
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import EngineOptions

# The places in a sequence's table, which is a `StateTable` of kernels.h. A snapshot is a length and a slot.
SOURCE, OWN, LENGTH, SNAPSHOTS = 0, 1, 2, (3, 5)
OPENING_TOKENS = 8  # at a chat's end, such as an empty thought, which its next turn leaves out
_TOKENS_PER_SNAPSHOT = 2048  # of `prefix_cache_tokens`


class StateGroup(CacheGroup):
    def __init__(self, layout: GroupLayout, options: EngineOptions) -> None:
        super().__init__(layout, options)
        self.allocator = PageAllocator(
            layout.pages, max(2, options.prefix_cache_tokens // _TOKENS_PER_SNAPSHOT)
        )
        self._takes_snapshots = options.prefix_cache
        self._ends: dict[CachedTokens, int] = {}  # of the step that is under way

    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        return (self.allocator.find(sequence.page_key(index)) is not None for index in range(pages))

    def reuse(self, sequence: CachedTokens, pages: int) -> None:
        table = self.tables[sequence] = array("i", [NO_PAGE, NO_PAGE, pages * PAGE_TOKENS, *[0, NO_PAGE] * 2])
        if pages and (snapshot := self.allocator.find(sequence.page_key(pages - 1))) is not None:
            self.allocator.hold(snapshot)
            table[SOURCE] = snapshot

    def missing(self, sequence: CachedTokens, end: int) -> int:
        return int(self.tables[sequence][OWN] == NO_PAGE)

    def reserve(self, sequence: CachedTokens, end: int) -> None:
        table, self._ends[sequence] = self.tables[sequence], end
        if table[OWN] == NO_PAGE:
            table[OWN] = self.allocator.allocate()
        wanted = {
            each // PAGE_TOKENS * PAGE_TOKENS for each in (sequence.fork, sequence.given - OPENING_TOKENS)
        }
        is_shared = self._takes_snapshots and sequence.shares_pages
        for place, length in zip(SNAPSHOTS, sorted(wanted) if is_shared else (), strict=False):
            is_new = (
                table[LENGTH] < length <= end
                and self.allocator.find(sequence.page_key(length // PAGE_TOKENS - 1)) is None
            )
            if is_new and self.allocator.free:
                table[place], table[place + 1] = length, self.allocator.allocate()

    def offer(self, sequence: CachedTokens, index: int) -> None:
        table = self.tables[sequence]
        for place in SNAPSHOTS:
            if table[place] == (index + 1) * PAGE_TOKENS:
                self.allocator.remember(table[place + 1], sequence.page_key(index))

    def trim(self, sequence: CachedTokens, computed: int) -> None:
        """Its state may be one token past `computed`. The kernel can repeat that one."""
        table = self.tables[sequence]
        self._release_others(table)
        table[SOURCE], table[LENGTH] = table[OWN], self._ends.pop(sequence)

    def release(self, sequence: CachedTokens) -> None:
        self._ends.pop(sequence, None)
        if table := self.tables.pop(sequence, None):
            self._release_others(table)
            if table[OWN] != NO_PAGE:
                self.allocator.release(table[OWN])

    def _release_others(self, table: "array[int]") -> None:
        for slot in {table[SOURCE], *(table[place + 1] for place in SNAPSHOTS)} - {NO_PAGE, table[OWN]}:
            self.allocator.release(slot)
        for place in SNAPSHOTS:
            table[place], table[place + 1] = 0, NO_PAGE
