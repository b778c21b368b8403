"""Writes each section of a sequence as soon as it is computed, so that a dying replica loses little.

A window or a snapshot is large, and of use only where a hit ends. So the latest is removed once the next is
whole, unless it lies where another prompt is likely to part from this one.

The writer holds no pages, and so can never keep a sequence waiting for one. If a page is reused while it is
being copied, its file is dropped.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gemma_engine.cache.group import CacheGroup
from gemma_engine.cache.layout import TOKENS_PER_WINDOW
from gemma_engine.cache.prefix import OPENING_TOKENS, CachedTokens
from gemma_engine.cache.sections import sections_in
from gemma_engine.cache.store.parts import SHORTEST_SECTIONS, Part, Prefix
from gemma_engine.cache.store.store import CalledOffError, PrefixStore


@dataclass
class _Trail:
    """What one sequence leaves in the store. Lengths are in sections."""

    prefix: Prefix
    partings: set[int]
    writing: "Future[None] | None" = None
    # The rest is the writer's.
    latest: int = 0  # the longest that is stored whole
    stored: set[Part] = field(default_factory=set)
    own: set[Part] = field(default_factory=set)  # those that were not there before


class Saver:
    def __init__(self, store: PrefixStore, groups: Sequence[CacheGroup]) -> None:
        self._store = store
        self._groups = groups
        self._trails: dict[CachedTokens, _Trail] = {}

    def follow(self, sequence: CachedTokens) -> None:
        """Call when it has advanced."""
        sections = sections_in(sequence.computed)
        if sections < SHORTEST_SECTIONS:
            return
        if sequence not in self._trails:
            self._trails[sequence] = _Trail(Prefix(self._store, self._groups, sequence), _partings(sequence))
        trail = self._trails[sequence]
        if sections > trail.prefix.sections:
            trail.prefix.extend(sequence, sections)
            # One that has yet to begin will see this section too.
            if not trail.writing or trail.writing.running() or trail.writing.done():
                trail.writing = self._store.save(partial(self._catch_up, trail))

    def forget(self, sequence: CachedTokens) -> None:
        self._trails.pop(sequence, None)

    def _catch_up(self, trail: _Trail) -> None:
        prefix = trail.prefix
        sections = prefix.sections
        for length in sorted({each for each in trail.partings if each < sections} | {sections}):
            unstored = [part for part in prefix.parts_for(length) if part not in trail.stored]
            trail.stored.update(part for part in unstored if self._ensure(trail, part))
            if trail.stored.issuperset(unstored):
                trail.latest = max(trail.latest, length)
            else:
                trail.partings.discard(length)  # its pages have gone
        kept = (each for each in (*trail.partings, trail.latest, sections) if each <= sections)
        needed = {part for length in kept for part in prefix.parts_for(length)}
        for part in trail.own - needed:
            self._store.folder.remove(prefix.name(part))
        trail.own &= needed

    def _ensure(self, trail: _Trail, part: Part) -> bool:
        """Gives whether the part is in the store now."""
        prefix = trail.prefix
        with suppress(CalledOffError):
            if not self._store.folder.renew(prefix.name(part)):
                self._write(prefix, part)
                trail.own.add(part)
            return True
        return False

    def _write(self, prefix: Prefix, part: Part) -> None:
        store = self._store
        allocator = self._groups[part.group].allocator
        keys = prefix.keys(part)
        sightings = list(filter(None, map(allocator.sight, keys)))
        if len(sightings) < len(keys):
            raise CalledOffError
        pages = np.array([each.page for each in sightings])

        def check() -> None:
            if store.is_closed or not all(map(allocator.is_unchanged, sightings)):
                raise CalledOffError

        def layers() -> Iterator[np.ndarray]:
            for layer in store.pages[part.group]:
                check()
                yield layer.take(pages, axis=0)
            check()

        store.write(prefix.name(part), prefix.size(part), layers())


def _partings(sequence: CachedTokens) -> set[int]:
    """Its chat's next turn parts at its prompt's end, and another question on the same text just before."""
    next_turn = sections_in(sequence.given - OPENING_TOKENS)
    apart = sections_in(TOKENS_PER_WINDOW)
    lengths = {sections_in(sequence.fork), next_turn - 1, next_turn, *range(apart, next_turn, apart)}
    return {each for each in lengths if each >= SHORTEST_SECTIONS}
