"""All the cache groups as one: a sequence gets its pages from every group, or from none."""

from collections.abc import Iterable, Sequence

from gemma_engine.cache.group import CacheGroup
from gemma_engine.cache.key_values import KeyValueGroup, SlidingWindowGroup
from gemma_engine.cache.layout import CacheLayout, GroupLayout
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.cache.states import StateGroup
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import EngineOptions, StateSpec


class CacheManager:
    def __init__(self, layout: CacheLayout, options: EngineOptions) -> None:
        self._groups = [_make_group(group, options) for group in layout.groups]
        self._share_prefixes = options.prefix_cache

    @property
    def can_rewind(self) -> bool:
        return all(group.can_rewind for group in self._groups)

    @property
    def pages(self) -> int:
        return sum(group.allocator.size for group in self._groups)

    @property
    def free_pages(self) -> int:
        return sum(group.allocator.free for group in self._groups)

    @property
    def unused_bytes(self) -> int:
        """Of the pages that have never been used, and so take no memory yet."""
        return sum(
            (group.layout.pages - group.allocator.used) * group.layout.page_bytes for group in self._groups
        )

    def page_tables(self, sequence: CachedTokens) -> tuple[memoryview, ...]:
        return tuple(memoryview(group.table(sequence)).toreadonly() for group in self._groups)

    def awaits(self, sequence: CachedTokens, leaders: Iterable[CachedTokens]) -> bool:
        """Whether one of `leaders` has yet to compute a page that it could then reuse."""
        if sequence.cached_pages is None:
            sequence.cached_pages = self._look_up(sequence)
        cached = sequence.cached_pages
        return any(
            self._will_supply(each, sequence, max(cached, each.computed // PAGE_TOKENS)) for each in leaders
        )

    def admit(self, sequences: Sequence[CachedTokens]) -> bool:
        """Start each from its longest cached prefix, or none if their known tokens would not all fit."""
        first = sequences[0]
        free = [group.allocator.free for group in self._groups]
        if any(have < needed for have, needed in zip(free, first.pages_needed, strict=False)):
            return False
        for sequence in sequences:
            self._start(sequence, self._look_up(sequence))
        lacking = self._lacking(sequences)
        if max(lacking) > 0:
            for sequence in sequences:
                self.release(sequence)
            first.pages_needed = tuple(have + more for have, more in zip(free, lacking, strict=True))
            return False
        for sequence in sequences:
            self.reserve(sequence, sequence.computed)
            sequence.cached_pages = None
            sequence.pages_needed = ()
        return True

    def catch_up(self, sequence: CachedTokens) -> None:
        """Before its first step, let a sequence skip whatever has been cached since it was admitted."""
        admitted_at = sequence.computed // PAGE_TOKENS
        cached = self._look_up(sequence)
        if cached <= admitted_at:
            return
        for pages in (cached, admitted_at):  # to start from a snapshot may take one more slot than there is
            self.release(sequence)
            self._start(sequence, pages)
            if self.reserve(sequence, sequence.computed):
                return

    def reserve(self, sequence: CachedTokens, end: int) -> bool:
        """Make room for the tokens before `end`, or change nothing."""
        if any(group.missing(sequence, end) > group.allocator.free for group in self._groups):
            return False
        for group in self._groups:
            group.reserve(sequence, end)
        return True

    def advance(self, sequence: CachedTokens, computed: int) -> None:
        """After a step has succeeded: offer the pages it filled, and give back those it is done with."""
        for group in self._groups:
            group.advance(sequence, computed, self._shares(sequence))
        sequence.computed = computed

    def release(self, sequence: CachedTokens) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.computed = 0

    def _start(self, sequence: CachedTokens, cached_pages: int) -> None:
        sequence.computed = cached_pages * PAGE_TOKENS
        for group in self._groups:
            group.reuse(sequence, cached_pages)

    def _lacking(self, sequences: Sequence[CachedTokens]) -> list[int]:
        return [sum(map(group.pages_to_finish, sequences)) - group.allocator.free for group in self._groups]

    def _look_up(self, sequence: CachedTokens) -> int:
        """The pages of the longest prefix that every group can supply."""
        most = sequence.output_from // PAGE_TOKENS if self._shares(sequence) else 0
        hits = list(map(all, zip(*(group.hits(sequence, most) for group in self._groups), strict=False)))
        sequence.fork = len(hits) * PAGE_TOKENS
        return max((pages for pages, found in enumerate(hits, 1) if found), default=0)

    def _will_supply(self, leader: CachedTokens, follower: CachedTokens, index: int) -> bool:
        return (
            self._shares(leader)
            and self._shares(follower)
            and (index + 1) * PAGE_TOKENS <= min(len(leader.tokens), follower.output_from)
            and leader.page_key(index) == follower.page_key(index)
        )

    def _shares(self, sequence: CachedTokens) -> bool:
        return self._share_prefixes and sequence.shares_pages


def _make_group(layout: GroupLayout, options: EngineOptions) -> CacheGroup:
    if isinstance(layout.spec, StateSpec):
        return StateGroup(layout, options)
    if layout.spec.window:
        return SlidingWindowGroup(layout, options, layout.spec.window)
    return KeyValueGroup(layout, options)
