"""Gives sequences their pages: all of them in the global pool, and only the window in the local one."""

from gemma_engine.cache.layout import PAGE_TOKENS, CacheLayout, pages_for, window_pages
from gemma_engine.cache.pool import PagePool
from gemma_engine.cache.sequence import NO_PAGE, Sequence


class CacheManager:
    def __init__(self, layout: CacheLayout, step_tokens: int, share_prefixes: bool) -> None:
        self.pools = PagePool(layout.global_pages), PagePool(layout.local_pages)
        self._global, self._local = self.pools
        self._window = layout.window
        self._most_local_pages = window_pages(layout.window, step_tokens)
        self._share_prefixes = share_prefixes

    def cached_pages(self, sequence: Sequence) -> int:
        """The longest reusable prefix: all its global pages, but only its last window of local ones."""
        longest = after_local_gap = 0
        for index in range(sequence.read_from // PAGE_TOKENS if self._shares(sequence) else 0):
            key = sequence.page_key(index)
            if self._global.find(key) is None:
                break
            if self._window and self._local.find(key) is None:
                after_local_gap = index + 1
            if after_local_gap <= self._first_local_page((index + 1) * PAGE_TOKENS):
                longest = index + 1
        return longest

    def will_supply(self, leader: Sequence, follower: Sequence, index: int) -> bool:
        """Whether `leader` has yet to compute that page, and `follower` could then reuse it."""
        end = (index + 1) * PAGE_TOKENS
        return (
            self._shares(leader)
            and self._shares(follower)
            and leader.computed < end <= min(len(leader.tokens), follower.read_from)
            and leader.page_key(index) == follower.page_key(index)
        )

    def admit(self, sequence: Sequence, cached_pages: int) -> bool:
        """Start from that prefix, unless the rest of the known tokens would then not fit."""
        sequence.computed = cached_pages * PAGE_TOKENS
        for pool, table, first in zip(
            self.pools, sequence.pages, (0, self._first_local_page(sequence.computed)), strict=True
        ):
            for index in range(cached_pages if pool.size else 0):
                page = pool.find(sequence.page_key(index)) if index >= first else None
                table.append(NO_PAGE if page is None else page)
                if page is not None:
                    pool.hold(page)

        missing = pages_for(len(sequence.tokens)) - cached_pages
        local_room = self._most_local_pages - (cached_pages - self._first_local_page(sequence.computed))
        if missing > self._global.free or (self._window and min(missing, local_room) > self._local.free):
            self.release(sequence)
            return False
        return True

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for the first `tokens` tokens, or change nothing."""
        wanted = pages_for(max(tokens, len(sequence.tokens))), pages_for(tokens) if self._window else 0
        needs = [
            (pool, table, pages - len(table))
            for pool, table, pages in zip(self.pools, sequence.pages, wanted, strict=True)
        ]
        if any(missing > pool.free for pool, _, missing in needs):
            return False
        for pool, table, missing in needs:
            table.extend(pool.allocate() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """After a step has succeeded: offer the pages it filled, and give back those behind the window."""
        if self._shares(sequence):
            for index in range(sequence.computed // PAGE_TOKENS, computed // PAGE_TOKENS):
                for pool, table in zip(self.pools, sequence.pages, strict=True):
                    if table:
                        pool.remember(table[index], sequence.page_key(index))
        for index in range(self._first_local_page(sequence.computed), self._first_local_page(computed)):
            self._local.release(sequence.pages.local[index])
            sequence.pages.local[index] = NO_PAGE
        sequence.computed = computed

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.pages, strict=True):
            while table:  # from the end, so that the start, which more prompts share, is evicted last
                if (page := table.pop()) != NO_PAGE:
                    pool.release(page)
        sequence.computed = 0

    def _shares(self, sequence: Sequence) -> bool:
        return self._share_prefixes and sequence.shares_pages

    def _first_local_page(self, position: int) -> int:
        return max(0, position - self._window + 1) // PAGE_TOKENS if self._window else 0
