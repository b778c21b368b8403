"""Brings a waiting sequence's prefix from the store into the cache, if that is quicker than computing it.

The store is searched while the sequence waits. Pages are read only once it has a place and room, or they
might be evicted again before its turn.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gemma_engine.cache.group import CacheGroup
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.cache.sections import sections_in, tokens_in
from gemma_engine.cache.store.parts import SHORTEST_SECTIONS, Part, Prefix
from gemma_engine.cache.store.store import LEAST_PATIENCE_S, CalledOffError, PrefixStore

SEARCH_SHARE = 0.1  # of the time that computing would take, for which a search is awaited
MOST_LOADS = 3  # for one wait. If others evict what it has loaded so often, it is computed after all

ComputingTime = Callable[[range], float]  # in seconds, for those positions of a prompt


class Found(NamedTuple):
    """Lengths in sections."""

    usable: int = 0
    known: int = 0  # beyond `usable`, windows or snapshots are missing


@dataclass
class _Read:
    """One part on its way into pages that nobody else can find yet."""

    part: Part
    pages: list[int]
    copying: threading.Lock = field(default_factory=threading.Lock)
    is_called_off: bool = False
    unchecked_layers: int = 0  # that are in the pages, though the file's checksum has not vouched for them


@dataclass
class _Fetch:
    """All that is done for one sequence: a search, and then perhaps reads."""

    prefix: Prefix
    cached_tokens: int  # that it would start from, without the store
    deadline: float = 0.0
    num_loads: int = 0
    search: "Future[Found | None] | None" = None
    found: Found = field(default_factory=Found)
    reads: "dict[Future[bool | None], _Read]" = field(default_factory=dict)
    held: list[tuple[CacheGroup, int]] = field(default_factory=list)  # every page of the hit, in order

    @property
    def futures(self) -> list[Future]:
        return [self.search] if self.search else list(self.reads)


class Loader:
    def __init__(
        self, store: PrefixStore, groups: Sequence[CacheGroup], computing_time: ComputingTime
    ) -> None:
        self.num_loaded_tokens = 0
        self._store = store
        self._groups = groups
        self._computing_time = computing_time
        self._fetches: dict[CachedTokens, _Fetch] = {}

    @property
    def futures(self) -> list[Future]:
        return [future for fetch in self._fetches.values() for future in fetch.futures if not future.done()]

    def found_for(self, sequence: CachedTokens) -> Found:
        return self._fetches[sequence].found if sequence in self._fetches else Found()

    def holds_back(self, sequence: CachedTokens, cached_tokens: int) -> bool:
        """Whether the store is still at work for that waiting sequence. The first call begins a search."""
        least = sections_in(cached_tokens) + SHORTEST_SECTIONS
        most = sections_in(sequence.output_from)
        if sequence not in self._fetches and least <= most and not self._store.is_resting:
            fetch = _Fetch(Prefix(self._store, self._groups, sequence), cached_tokens)
            fetch.prefix.extend(sequence, most)
            self._fetches[sequence] = fetch
            self._search(fetch, most)
        return sequence in self._fetches and bool(self._fetches[sequence].futures)

    def is_loading_for(self, sequence: CachedTokens, cached_tokens: int) -> bool:
        """Whether enough of its prefix to be worth waiting for is being read, for it or for another."""
        least = sections_in(cached_tokens) + SHORTEST_SECTIONS
        if least > sections_in(sequence.output_from):
            return False
        loading = (
            other for other, fetch in self._fetches.items() if fetch.reads and fetch.found.usable >= least
        )
        return any(other.mark(least - 1) == sequence.mark(least - 1) for other in loading)

    def should_load(self, sequence: CachedTokens) -> bool:
        """For one that has been started from what is in memory."""
        fetch = self._fetches.get(sequence)
        if not fetch or tokens_in(fetch.found.usable) <= sequence.computed or self._store.is_resting:
            return False
        if fetch.num_loads == MOST_LOADS:
            return False
        fetch.cached_tokens = sequence.computed
        reading = self._store.seconds_to_read(sum(map(fetch.prefix.size, self._missing(fetch))))
        return reading < self._seconds_to_compute(fetch, fetch.found.usable)

    def load(self, sequence: CachedTokens) -> None:
        """For one that holds no pages. If its hit does not fit in the free ones, it is computed after all."""
        fetch = self._fetches[sequence]
        fetch.num_loads += 1
        missing = self._missing(fetch)
        for part in sorted(set(fetch.prefix.parts_for(fetch.found.usable)).difference(missing)):
            self._hold(fetch, part)
        needed = Counter(part.group for part in missing for _ in fetch.prefix.keys(part))
        if not missing or any(count > self._groups[group].allocator.free for group, count in needed.items()):
            self._release(fetch)
            fetch.found = Found()
            return
        for part in missing:
            read = _Read(part, self._allocate(fetch, part))
            fetch.reads[self._store.load(partial(self._read, fetch.prefix, read))] = read
        self._wait_at_most(fetch, self._seconds_to_compute(fetch, fetch.found.usable))

    def collect(self) -> None:
        """Between steps: take in what the threads have finished, and give up on what is late."""
        for sequence, fetch in self._fetches.items():
            if not (futures := fetch.futures):
                continue
            is_finished = all(future.done() for future in futures)
            if not is_finished and self._store.clock() < fetch.deadline:
                continue
            if not is_finished:
                self._store.give_up_waiting()
            if fetch.search:
                fetch.found = (is_finished and fetch.search.result()) or Found()
                fetch.search.cancel()
                fetch.search = None
            else:
                self._end_reads(sequence, fetch)

    def forget(self, sequence: CachedTokens) -> None:
        if fetch := self._fetches.pop(sequence, None):
            self._call_off(fetch)
            self._release(fetch)

    def _search(self, fetch: _Fetch, most: int) -> None:
        fetch.search = self._store.search(partial(self._find, fetch.prefix, most))
        self._wait_at_most(fetch, SEARCH_SHARE * self._seconds_to_compute(fetch, most))

    def _seconds_to_compute(self, fetch: _Fetch, sections: int) -> float:
        return self._computing_time(range(fetch.cached_tokens, tokens_in(sections)))

    def _missing(self, fetch: _Fetch) -> list[Part]:
        prefix = fetch.prefix
        return [part for part in prefix.parts_for(fetch.found.usable) if not self._is_resident(prefix, part)]

    def _wait_at_most(self, fetch: _Fetch, seconds: float) -> None:
        fetch.deadline = self._store.clock() + max(seconds, LEAST_PATIENCE_S)

    def _find(self, prefix: Prefix, most: int) -> Found:
        """On another thread. A prompt that is new costs one look at the disk."""

        @cache
        def is_there(part: Part) -> bool:
            return self._is_resident(prefix, part) or self._store.folder.has(prefix.name(part))

        whole = [number for number, group in enumerate(self._groups) if group.needs_whole_prefix]
        known = 0
        while known < most and all(is_there(Part(number, known)) for number in whole):
            known += 1
        usable = (n for n in range(known, 0, -1) if all(map(is_there, prefix.parts_for(n))))
        return Found(next(usable, 0), known)

    def _read(self, prefix: Prefix, read: _Read) -> bool:
        """On another thread. It has a buffer, since a read that hangs must not reach the pages later."""
        layers = self._store.pages[read.part.group]
        buffer = np.empty((len(read.pages), *layers.shape[2:]), layers.dtype)
        with self._store.reading(prefix.name(read.part), len(layers), buffer) as arrays:
            for number, array in enumerate(arrays):
                with read.copying:
                    if read.is_called_off or self._store.is_closed:
                        raise CalledOffError
                    layers[number, read.pages] = array
                    read.unchecked_layers += 1
        read.unchecked_layers = 0
        return True

    def _end_reads(self, sequence: CachedTokens, fetch: _Fetch) -> None:
        failed = []
        for future, read in fetch.reads.items():
            group = self._groups[read.part.group]
            if future.done() and future.result():
                for index, page in zip(group.kept_of(read.part.section), read.pages, strict=True):
                    group.remember(sequence, index, page)
            else:
                failed.append(read.part.section)
        self._call_off(fetch)
        self._release(fetch)
        sequence.cached_pages = None
        if not failed:
            self.num_loaded_tokens += tokens_in(fetch.found.usable) - fetch.cached_tokens
            return
        fetch.found = Found()
        if not self._store.is_resting:  # an earlier window may serve
            self._search(fetch, min(failed))

    def _call_off(self, fetch: _Fetch) -> None:
        """Unchecked bytes are wiped: attention cannot mask a NaN that a page's next holder finds there."""
        for future, read in fetch.reads.items():
            future.cancel()
            with read.copying:
                read.is_called_off = True
            if not self._store.is_closed:
                self._store.pages[read.part.group][: read.unchecked_layers, read.pages] = 0
        fetch.reads = {}

    def _is_resident(self, prefix: Prefix, part: Part) -> bool:
        return None not in map(self._groups[part.group].allocator.find, prefix.keys(part))

    def _hold(self, fetch: _Fetch, part: Part) -> None:
        group = self._groups[part.group]
        for page in map(group.allocator.find, fetch.prefix.keys(part)):
            assert page is not None
            group.allocator.hold(page)
            fetch.held.append((group, page))

    def _allocate(self, fetch: _Fetch, part: Part) -> list[int]:
        group = self._groups[part.group]
        pages = [group.allocator.allocate() for _ in group.kept_of(part.section)]
        fetch.held += ((group, page) for page in pages)
        return pages

    def _release(self, fetch: _Fetch) -> None:
        for group, page in reversed(fetch.held):
            group.allocator.release(page)
        fetch.held = []
