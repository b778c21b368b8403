"""What the cache's manager asks of each kind of layer.

A prefix is counted in pages of `PAGE_TOKENS` tokens, even by a group whose own pages hold something else.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator

from gemma_engine.cache.allocator import PageAllocator
from gemma_engine.cache.layout import GroupLayout
from gemma_engine.cache.prefix import CachedTokens

NO_PAGE = -1  # as the kernels spell it


class CacheGroup(ABC):
    layout: GroupLayout
    allocator: PageAllocator
    can_rewind: bool  # whether a token that has been computed can be taken back, as a wrong draft must be
    needs_whole_prefix: bool  # for a hit, or else only its end

    @abstractmethod
    def hits(self, sequence: CachedTokens, pages: int) -> Iterator[bool]:
        """For a prefix of 1, 2, ... pages, whether it is here. May end once no longer one can be."""

    @abstractmethod
    def reuse(self, sequence: CachedTokens, pages: int) -> None:
        """Start the sequence from a prefix that `hits` has found, or from an empty one."""

    @abstractmethod
    def pages_to_finish(self, sequence: CachedTokens) -> int:
        """The free pages that will take the sequence to the end of its known tokens."""

    @abstractmethod
    def missing(self, sequence: CachedTokens, end: int) -> int:
        """The free pages that `reserve` needs."""

    @abstractmethod
    def reserve(self, sequence: CachedTokens, end: int) -> None:
        """Make room to compute the sequence up to `end`."""

    @abstractmethod
    def table(self, sequence: CachedTokens) -> "array[int]":
        """A copy of what tells the kernels where the sequence's pages are."""

    @abstractmethod
    def advance(self, sequence: CachedTokens, computed: int, is_shared: bool) -> None:
        """A step has taken the sequence that far. Give back what it is done with, and share what it made."""

    @abstractmethod
    def release(self, sequence: CachedTokens) -> None:
        """Give back all that the sequence holds, if anything."""

    @abstractmethod
    def sections_for(self, sections: int) -> range:
        """Those that a hit of that many sections needs."""

    @abstractmethod
    def kept_of(self, section: int) -> range:
        """The indices of the keys under which it keeps a section."""

    @abstractmethod
    def remember(self, sequence: CachedTokens, index: int, page: int) -> None:
        """Offer a page to others, under the sequence's key of that index."""
