"""The cache groups of attention, whose pages hold the keys and values of `PAGE_TOKENS` tokens."""

from array import array
from collections.abc import Iterator

from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.cache.group import NO_PAGE, CacheGroup
from gemma_engine.cache.layout import GroupLayout, most_pages, pages_for
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.cache.sections import pages_of, sections_in, tokens_in
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import USUAL_PREFIX_TOKENS, EngineOptions

_FAVOURED_WINDOWS = 4  # a prefix as long as this many is worth more than its last window takes


class KeyValueGroup(CacheGroup):
    """Layers that attend to every earlier token, so that a sequence holds all its pages to the end."""

    can_rewind = True  # the keys of a wrong draft are simply written over
    needs_whole_prefix = True

    def __init__(self, layout: GroupLayout, options: EngineOptions) -> None:
        self.layout = layout
        kept_tokens = options.prefix_cache_tokens
        self.allocator = PageAllocator(layout.pages, kept_tokens and pages_for(kept_tokens))
        self._tables: dict[CachedTokens, array[int]] = {}  # entry i holds the positions from i * PAGE_TOKENS

    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        for index in range(pages):
            if self.allocator.find(sequence.page_key(index)) is None:
                return
            yield True

    def reuse(self, sequence: CachedTokens, pages: int) -> None:
        first = self._first_page(pages * PAGE_TOKENS)
        table = self._tables[sequence] = array("i", [NO_PAGE] * first)
        for index in range(first, pages):
            page = self.allocator.find(sequence.page_key(index))
            assert page is not None
            self.allocator.hold(page)
            table.append(page)

    def pages_to_finish(self, sequence: CachedTokens) -> int:
        return self.missing(sequence, len(sequence.tokens))

    def missing(self, sequence: CachedTokens, end: int) -> int:
        """Those of the whole prompt, so that one that has begun can be finished."""
        return pages_for(max(end, len(sequence.tokens))) - len(self._tables[sequence])

    def reserve(self, sequence: CachedTokens, end: int) -> None:
        self._tables[sequence].extend(self.allocator.allocate() for _ in range(self.missing(sequence, end)))

    def table(self, sequence: CachedTokens) -> "array[int]":
        return self._tables[sequence][:]

    def advance(self, sequence: CachedTokens, computed: int, is_shared: bool) -> None:
        if is_shared:
            for index in range(sequence.computed // PAGE_TOKENS, computed // PAGE_TOKENS):
                self.remember(sequence, index, self._tables[sequence][index])

    def release(self, sequence: CachedTokens) -> None:
        # From the end, so that the start, which more prompts share, is evicted last.
        for page in reversed(self._tables.pop(sequence, ())):
            if page != NO_PAGE:
                self.allocator.release(page)

    def sections_for(self, sections: int) -> range:
        return range(sections_in(self._first_page(tokens_in(sections)) * PAGE_TOKENS), sections)

    def kept_of(self, section: int) -> range:
        pages = pages_of(section)
        return range(max(pages.start, self._first_page(tokens_in(section + 1))), pages.stop)

    def remember(self, sequence: CachedTokens, index: int, page: int) -> None:
        section = sections_in(index * PAGE_TOKENS)
        mark = sequence.mark(section) if index == pages_of(section)[-1] else None
        self.allocator.remember(page, sequence.page_key(index), mark)

    def _first_page(self, position: int) -> int:
        """That a query at this position reads."""
        return 0


class SlidingWindowGroup(KeyValueGroup):
    """Layers with a window. A sequence holds only that, and a prefix hit needs only its last one."""

    needs_whole_prefix = False

    def __init__(self, layout: GroupLayout, options: EngineOptions, window: int) -> None:
        super().__init__(layout, options)
        self._window = window
        self._step_tokens = options.step_size
        for_prefixes = min(layout.pages, pages_for(options.prefix_cache_tokens or USUAL_PREFIX_TOKENS))
        # A step's worth at least, which a prompt that waited for this one may need.
        self._kept_pages = max(for_prefixes // 4, pages_for(options.step_size) + 1)

    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        after_gap = 0
        for index in range(pages):
            if self.allocator.find(sequence.page_key(index)) is None:
                after_gap = index + 1
            yield after_gap <= self._first_page((index + 1) * PAGE_TOKENS)

    def pages_to_finish(self, sequence: CachedTokens) -> int:
        held = len(self._tables[sequence]) - self._first_page(sequence.computed)
        room = most_pages(self.layout.spec, len(sequence.tokens), self._step_tokens) - held
        return min(self.missing(sequence, len(sequence.tokens)), room)

    def missing(self, sequence: CachedTokens, end: int) -> int:
        return pages_for(end) - len(self._tables[sequence])

    def advance(self, sequence: CachedTokens, computed: int, is_shared: bool) -> None:
        super().advance(sequence, computed, is_shared)
        table = self._tables[sequence]
        left_behind = range(self._first_page(sequence.computed), self._first_page(computed))
        for index in left_behind:
            self.allocator.release(table[index])
            table[index] = NO_PAGE
        if is_shared:
            self._demote_middle(sequence, left_behind)

    def release(self, sequence: CachedTokens) -> None:
        """Without its last window a long prefix is worth nothing, so short ones must not push that out."""
        super().release(sequence)
        for end in (sequence.fork, sequence.given, sequence.computed) if sequence.shares_pages else ():
            if _FAVOURED_WINDOWS * self._window <= end <= sequence.computed:
                for index in self._window_before(end):
                    self.allocator.favour(sequence.page_key(index))

    def _demote_middle(self, sequence: CachedTokens, left_behind: range) -> None:
        """Long work would cycle through the whole group, so the pages of its middle are the first to go.

        Those stay where others are likely to part from it: near its start and its end, where it parted from
        another, and at the end of its prompt, since a chat's next turn leaves out this reply's thinking.
        """
        kept = self._kept_pages
        for index in range(max(kept, left_behind.start - kept), left_behind.stop - kept):
            if not any(index in self._window_before(end) for end in (sequence.fork, sequence.given)):
                self.allocator.demote(sequence.page_key(index))

    def _window_before(self, position: int) -> range:
        """The pages that a hit needs, if it ends at that position's page or the one before."""
        end = position // PAGE_TOKENS
        return range(self._first_page((end - 1) * PAGE_TOKENS), end)

    def _first_page(self, position: int) -> int:
        return max(0, position - self._window + 1) // PAGE_TOKENS
