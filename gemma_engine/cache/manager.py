"""All the cache groups as one: a sequence gets its pages from every group, or from none."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from functools import reduce
from operator import and_

from gemma_engine.cache.group import CacheGroup
from gemma_engine.cache.key_values import KeyValueGroup, SlidingWindowGroup
from gemma_engine.cache.layout import CacheLayout, GroupLayout
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.cache.sections import tokens_in
from gemma_engine.cache.states import StateGroup
from gemma_engine.cache.store import PrefixStore
from gemma_engine.cache.store.loader import ComputingTime, Found, Loader
from gemma_engine.cache.store.saver import Saver
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import EngineOptions, StateSpec


class Admission(Enum):
    STARTED = auto()
    LOADING = auto()  # from the store; ask again once `awaits` is false
    NO_ROOM = auto()


class CacheManager:
    def __init__(self, layout: CacheLayout, options: EngineOptions) -> None:
        self._groups = [_make_group(group, options) for group in layout.groups]
        self._share_prefixes = options.prefix_cache
        self._loader: Loader | None = None
        self._saver: Saver | None = None

    def attach(self, store: PrefixStore, computing_time: ComputingTime) -> None:
        self._loader = Loader(store, self._groups, computing_time)
        self._saver = Saver(store, self._groups)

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
        """Of the pages that it counts on, but that have never been used, and so take no memory yet."""
        return sum(max(0, g.layout.pages - g.allocator.used) * g.layout.page_bytes for g in self._groups)

    @property
    def num_loaded_tokens(self) -> int:
        return self._loader.num_loaded_tokens if self._loader else 0

    @property
    def futures(self) -> list[Future]:
        """The store's work that waiting sequences await."""
        return self._loader.futures if self._loader else []

    def marks(self) -> set[int]:
        """Of the prefixes whose last page every group has. An estimate, since earlier ones may be gone."""
        fewest_first = sorted((group.allocator.marks for group in self._groups), key=len)
        return reduce(and_, fewest_first[1:], set(fewest_first[0]))

    def allow_spare_pages(self, is_allowed: bool, share: float = 1.0) -> list[range]:
        """Each group keeps up to that share of its spare pages, and takes fresh ones only if it is allowed.

        Gives, for each group, the pages whose memory can go back to the system.
        """
        unused = []
        for group in self._groups:
            most = group.layout.pages + int(share * group.layout.spare_pages)
            unused.append(group.allocator.shrink(most))
            group.allocator.resize(most if is_allowed else group.layout.pages)
        return unused

    def collect_loads(self) -> None:
        if self._loader:
            self._loader.collect()

    def page_tables(self, sequence: CachedTokens) -> tuple[memoryview, ...]:
        return tuple(memoryview(group.table(sequence)).toreadonly() for group in self._groups)

    def expected_hit(self, sequence: CachedTokens) -> int:
        """The tokens of a waiting sequence that memory or the store has."""
        return max(self._cached_tokens(sequence), tokens_in(self._found_for(sequence).usable))

    def awaits(self, sequence: CachedTokens, running: Iterable[CachedTokens]) -> bool:
        """Whether pages that it could reuse are on their way: from a running sequence, or from the store."""
        if not self._shares(sequence):
            return False
        cached = self._cached_tokens(sequence)
        had_leader = sequence.has_leader
        sequence.has_leader = any(self._will_supply(each, sequence, cached) for each in running)
        if self._loader and self._loader.is_loading_for(sequence, cached):
            sequence.has_leader = True
        if had_leader and not sequence.has_leader:
            sequence.cached_pages = None
        if sequence.has_leader or not self._loader:
            return sequence.has_leader
        return self._loader.holds_back(sequence, self._cached_tokens(sequence))

    def admit(self, sequences: Sequence[CachedTokens]) -> Admission:
        """Start each from its longest cached prefix, or none if their known tokens would not all fit."""
        first = sequences[0]  # which remembers what they lacked, so that a long wait costs no look-ups
        free = [group.allocator.free for group in self._groups]
        if any(have < needed for have, needed in zip(free, first.pages_needed, strict=False)):
            return Admission.NO_ROOM
        for sequence in sequences:
            self._start(sequence, self._look_up(sequence))
        lacking = self._lacking(sequences)
        if max(lacking) > 0:
            for sequence in sequences:
                self._give_back(sequence)
            first.pages_needed = tuple(have + more for have, more in zip(free, lacking, strict=True))
            return Admission.NO_ROOM
        first.pages_needed = ()
        if self._load_instead(sequences):
            return Admission.LOADING
        for sequence in sequences:
            self.reserve(sequence, sequence.computed)
            sequence.cached_pages = None
        return Admission.STARTED

    def catch_up(self, sequence: CachedTokens) -> None:
        """Before its first step, let a sequence skip whatever has been cached since it was admitted."""
        admitted_at = sequence.computed // PAGE_TOKENS
        cached = self._look_up(sequence)
        if cached <= admitted_at:
            return
        for pages in (cached, admitted_at):  # to start from a snapshot may take one more slot than there is
            self._give_back(sequence)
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
        if self._saver and self._shares(sequence):
            self._saver.follow(sequence)

    def release(self, sequence: CachedTokens) -> None:
        """It has ended, or must wait again."""
        self._give_back(sequence)
        if self._loader and self._saver:
            self._loader.forget(sequence)
            self._saver.forget(sequence)

    def _load_instead(self, sequences: Sequence[CachedTokens]) -> bool:
        """If the store has more for any of those that were just started, they wait again while it is read."""
        if not (loader := self._loader):
            return False
        # A prefix that was in memory when it came may have been evicted since, so a search can still be due.
        sharing = filter(self._shares, sequences)
        is_searching = any(loader.holds_back(each, each.computed) for each in sharing)
        stored = next(filter(loader.should_load, sequences), None)
        if not (is_searching or stored):
            return False
        if stored and not is_searching:
            self._give_back(stored)
            loader.load(stored)  # while the others hold their pages, or they would evict each other for ever
        for sequence in sequences:
            self._give_back(sequence)
        return True

    def _give_back(self, sequence: CachedTokens) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.computed = 0

    def _start(self, sequence: CachedTokens, cached_pages: int) -> None:
        sequence.computed = cached_pages * PAGE_TOKENS
        for group in self._groups:
            group.reuse(sequence, cached_pages)

    def _lacking(self, sequences: Sequence[CachedTokens]) -> list[int]:
        return [sum(map(group.pages_to_finish, sequences)) - group.allocator.free for group in self._groups]

    def _cached_tokens(self, sequence: CachedTokens) -> int:
        if sequence.cached_pages is None:
            sequence.cached_pages = self._look_up(sequence)
        return sequence.cached_pages * PAGE_TOKENS

    def _found_for(self, sequence: CachedTokens) -> Found:
        return self._loader.found_for(sequence) if self._loader else Found()

    def _look_up(self, sequence: CachedTokens) -> int:
        """The pages of the longest prefix that every group can supply."""
        most = sequence.output_from // PAGE_TOKENS if self._shares(sequence) else 0
        hits = list(map(all, zip(*(group.hits(sequence, most) for group in self._groups), strict=False)))
        sequence.fork = max(len(hits) * PAGE_TOKENS, tokens_in(self._found_for(sequence).known))
        return max((pages for pages, found in enumerate(hits, 1) if found), default=0)

    def _will_supply(self, leader: CachedTokens, follower: CachedTokens, cached_tokens: int) -> bool:
        index = max(cached_tokens, leader.computed) // PAGE_TOKENS
        return (
            self._shares(leader)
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
