"""A part is what one cache group keeps of one section. Each is a file, with its pages layer by layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemma_engine.cache.group import CacheGroup
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.cache.sections import pages_of
from gemma_engine.cache.store.store import PrefixStore

SHORTEST_SECTIONS = 2  # less is not worth a file, or a search


class Part(NamedTuple):
    group: int
    section: int


class Prefix:
    """What the store's threads may know of a sequence. Only the engine's thread extends it."""

    def __init__(self, store: PrefixStore, groups: Sequence[CacheGroup], sequence: CachedTokens) -> None:
        self.sections = 0
        self._store = store
        self._groups = groups
        self._adapter = sequence.adapter
        self._keys: list[bytes] = []

    def extend(self, sequence: CachedTokens, sections: int) -> None:
        self._keys += map(sequence.page_key, range(len(self._keys), pages_of(sections).start))
        self.sections = sections

    def parts_for(self, sections: int) -> Iterator[Part]:
        """Those that a hit of that length needs."""
        for number, group in enumerate(self._groups):
            yield from (Part(number, section) for section in group.sections_for(sections))

    def keys(self, part: Part) -> list[bytes]:
        return [self._keys[index] for index in self._groups[part.group].kept_of(part.section)]

    def name(self, part: Part) -> bytes:
        return self._store.name(self._adapter, part.group, self._keys[pages_of(part.section)[-1]])

    def size(self, part: Part) -> int:
        group = self._groups[part.group]
        return len(group.kept_of(part.section)) * group.layout.page_bytes
