"""The groups of keys and values: which pages a sequence must reserve, may reuse, and gives back.

Rolling back needs no rule here: the keys of a rejected draft are simply written over.
"""

from array import array
from collections.abc import Iterator

from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.cache.layout import GroupLayout, most_pages, pages_for
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import EngineOptions

NO_PAGE = -1


class CacheGroup:
    """Layers that attend to every earlier token, so that a sequence holds all its pages to the end."""

    def __init__(self, layout: GroupLayout, options: EngineOptions) -> None:
        self.layout = layout
        self.allocator = PageAllocator(layout.pages, pages_for(options.prefix_cache_tokens))
        self._step_tokens = options.step_tokens
        self.tables: dict[CachedTokens, array[int]] = {}  # entry i holds the positions from i * PAGE_TOKENS

    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        """For a prefix of 1, 2, ... pages, whether it is all here. Ends once no longer one can be."""
        for index in range(pages):
            if self.allocator.find(sequence.page_key(index)) is None:
                return
            yield True

    def reuse(self, sequence: CachedTokens, pages: int) -> None:
        """Start the sequence's table with a prefix that `hits` has found."""
        first = self._first_page(pages * PAGE_TOKENS)
        table = self.tables[sequence] = array("i", [NO_PAGE] * first)
        for index in range(first, pages):
            page = self.allocator.find(sequence.page_key(index))
            assert page is not None
            self.allocator.hold(page)
            table.append(page)

    def pages_to_finish(self, sequence: CachedTokens) -> int:
        """The free pages that will take the sequence to the end of its known tokens."""
        return self.missing(sequence, len(sequence.tokens))

    def missing(self, sequence: CachedTokens, end: int) -> int:
        """The pages to reserve before computing up to `end`. A whole prompt's, so that it can be finished."""
        return pages_for(max(end, len(sequence.tokens))) - len(self.tables[sequence])

    def reserve(self, sequence: CachedTokens, end: int) -> None:
        self.tables[sequence].extend(self.allocator.allocate() for _ in range(self.missing(sequence, end)))

    def offer(self, sequence: CachedTokens, index: int) -> None:
        """Let other sequences find this full page."""
        self.allocator.remember(self.tables[sequence][index], sequence.page_key(index))

    def trim(self, sequence: CachedTokens, computed: int) -> None:
        """Give back the pages that no position from `computed` on will read."""
        table = self.tables[sequence]
        for index in range(self._first_page(sequence.computed), self._first_page(computed)):
            self.allocator.release(table[index])
            table[index] = NO_PAGE

    def release(self, sequence: CachedTokens) -> None:
        # From the end, so that the start, which more prompts share, is evicted last.
        for page in reversed(self.tables.pop(sequence, ())):
            if page != NO_PAGE:
                self.allocator.release(page)

    def _first_page(self, position: int) -> int:
        """That a query at this position reads."""
        return 0


class SlidingWindowGroup(CacheGroup):
    """Layers with a window. A sequence holds only that, and a prefix hit needs only its last one."""

    def __init__(self, layout: GroupLayout, options: EngineOptions) -> None:
        super().__init__(layout, options)
        for_prefixes = min(layout.pages, pages_for(options.prefix_cache_tokens))
        # A step's worth at least, which a prompt that waited for this one may need.
        self._kept_pages = max(for_prefixes // 4, pages_for(options.step_tokens) + 1)

    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        after_gap = 0
        for index in range(pages):
            if self.allocator.find(sequence.page_key(index)) is None:
                after_gap = index + 1
            yield after_gap <= self._first_page((index + 1) * PAGE_TOKENS)

    def pages_to_finish(self, sequence: CachedTokens) -> int:
        held = len(self.tables[sequence]) - self._first_page(sequence.computed)
        room = most_pages(self.layout.spec, len(sequence.tokens), self._step_tokens) - held
        return min(self.missing(sequence, len(sequence.tokens)), room)

    def missing(self, sequence: CachedTokens, end: int) -> int:
        return pages_for(end) - len(self.tables[sequence])

    def trim(self, sequence: CachedTokens, computed: int) -> None:
        """Long work would cycle through the whole group, so the pages of its middle are the first to go.

        Those stay where others are likely to part from it: near its start and its end, where it parted from
        another, and at the end of its prompt, since a chat's next turn leaves out this reply's thinking.
        """
        super().trim(sequence, computed)
        kept = self._kept_pages
        middle = range(
            max(kept, self._first_page(sequence.computed) - kept), self._first_page(computed) - kept
        )
        for index in middle if sequence.shares_pages else ():
            if not any(index in self._window_before(end) for end in (sequence.fork, sequence.given)):
                self.allocator.demote(sequence.page_key(index))

    def _window_before(self, position: int) -> range:
        """The pages that a hit needs, if it ends at that position's page or the one before."""
        end = position // PAGE_TOKENS
        return range(self._first_page((end - 1) * PAGE_TOKENS), end)

    def _first_page(self, position: int) -> int:
        return max(0, position - self.layout.spec.window + 1) // PAGE_TOKENS
